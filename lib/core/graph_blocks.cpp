#include "core/graph_blocks.hpp"

#include <algorithm>

#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

bool has_ended(const DeferredBlock& block) {
  return std::ranges::all_of(block.graphs,
                             [](const auto& capture) { return capture->destroyed.load(); });
}

}  // namespace

std::shared_ptr<const Capture> GraphBlocks::capture_on(CUstream stream) {
  const std::uint64_t id = capture_info(stream).id;
  const std::scoped_lock lock(mutex_);
  if (const auto known = captures_.find(id); known != captures_.end()) return known->second;

  auto capture = std::make_shared<Capture>();
  capture->id = id;
  retain_in_capture(stream, std::shared_ptr<void>(nullptr, [capture](void*) {
                      capture->destroyed = true;
                      a_graph_was_destroyed = true;
                    }));
  return captures_[id] = capture;
}

void GraphBlocks::add(DeferredBlock& block, const StreamState* reusable_on) {
  const std::scoped_lock lock(mutex_);
  const auto added = blocks_.insert(blocks_.end(), std::move(block));
  owner_ = allocator_.weak_from_this().lock();
  if (reusable_on == nullptr) return;
  const ReuseKey key{added->record.capture->id, reusable_on->key(), added->record.underlying.bytes};
  attempt("keep a temporary for reuse", [&] { reusable_.emplace(key, added); });
}

std::optional<StrategyBlock> GraphBlocks::reuse(const Capture& capture, const StreamState& stream,
                                                std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto best = reusable_.lower_bound({capture.id, stream.key(), bytes});
  if (best == reusable_.end() || best->first > ReuseKey{capture.id, stream.key(), 2 * bytes}) {
    return std::nullopt;
  }
  const StrategyBlock underlying = best->second->record.underlying;
  blocks_.erase(best->second);
  reusable_.erase(best);
  return underlying;
}

std::list<DeferredBlock> GraphBlocks::take_ended() {
  const std::scoped_lock lock(mutex_);
  std::list<DeferredBlock> ended;
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto block = next++;
    if (has_ended(*block)) ended.splice(ended.end(), blocks_, block);
  }
  std::erase_if(reusable_, [](const auto& item) { return has_ended(*item.second); });
  std::erase_if(captures_, [](const auto& item) { return item.second->destroyed.load(); });
  return ended;
}

std::shared_ptr<Allocator> GraphBlocks::put_back(std::list<DeferredBlock>& blocks) noexcept {
  const std::scoped_lock lock(mutex_);
  blocks_.splice(blocks_.end(), blocks);
  return blocks_.empty() ? std::move(owner_) : nullptr;
}

std::size_t GraphBlocks::bytes() const {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const DeferredBlock& block : blocks_) total += block.record.underlying.bytes;
  return total;
}

}  // namespace quarry::detail
