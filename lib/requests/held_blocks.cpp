#include "requests/held_blocks.hpp"

#include <algorithm>

#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

bool has_ended(const DeferredBlock& block) {
  return std::ranges::all_of(block.holds, [](const auto& hold) { return hold->has_ended.load(); });
}

}  // namespace

std::shared_ptr<const Hold> HeldBlocks::capture_on(CUstream stream) {
  const std::uint64_t id = capture_info(stream).id;
  const std::scoped_lock lock(mutex_);
  if (const auto known = captures_.find(id); known != captures_.end()) return known->second;

  auto capture = std::make_shared<Hold>();
  capture->capture_id = id;
  retain_in_capture(stream, std::shared_ptr<void>(nullptr, [capture](void*) { capture->end(); }));
  return captures_[id] = capture;
}

void HeldBlocks::add(DeferredBlock& block, const StreamState* reusable_on) {
  const std::scoped_lock lock(mutex_);
  const auto added = blocks_.insert(blocks_.end(), std::move(block));
  owner_ = allocator_.weak_from_this().lock();
  if (has_ended(*added)) a_hold_has_ended = true;
  if (reusable_on == nullptr) return;
  const ReuseKey key{added->record.capture->capture_id, reusable_on->key(),
                     added->record.underlying.bytes};
  attempt("keep a temporary for reuse", [&] { reusable_.emplace(key, added); });
}

std::optional<BlockRecord> HeldBlocks::reuse(const Hold& capture, const StreamState& stream,
                                             std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto best = reusable_.lower_bound({capture.capture_id, stream.key(), bytes});
  if (best == reusable_.end() ||
      best->first > ReuseKey{capture.capture_id, stream.key(), 2 * bytes}) {
    return std::nullopt;
  }
  BlockRecord record = std::move(best->second->record);
  blocks_.erase(best->second);
  reusable_.erase(best);
  return record;
}

std::list<DeferredBlock> HeldBlocks::take_ended() {
  const std::scoped_lock lock(mutex_);
  std::list<DeferredBlock> ended;
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    const auto block = next++;
    if (has_ended(*block)) ended.splice(ended.end(), blocks_, block);
  }
  std::erase_if(reusable_, [](const auto& item) { return has_ended(*item.second); });
  std::erase_if(captures_, [](const auto& item) { return item.second->has_ended.load(); });
  return ended;
}

std::shared_ptr<Allocator> HeldBlocks::put_back(std::list<DeferredBlock>& blocks) noexcept {
  const std::scoped_lock lock(mutex_);
  blocks_.splice(blocks_.end(), blocks);
  return blocks_.empty() ? std::move(owner_) : nullptr;
}

std::size_t HeldBlocks::bytes(bool of_graphs) const {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  const auto counts = [&](const auto& hold) { return (hold->capture_id != 0) == of_graphs; };
  for (const DeferredBlock& block : blocks_) {
    if (std::ranges::any_of(block.holds, counts)) total += block.record.underlying.bytes;
  }
  return total;
}

}  // namespace quarry::detail
