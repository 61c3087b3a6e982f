#include "core/graph_holds.hpp"

#include <algorithm>

#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

bool has_ended(const Hold& hold) {
  return std::ranges::all_of(hold.graphs, [](const auto& capture) { return capture->gone.load(); });
}

}  // namespace

std::shared_ptr<const Capture> GraphHolds::capture_on(CUstream stream) {
  const std::uint64_t id = capture_id(stream);
  const std::scoped_lock lock(mutex_);
  if (const auto known = captures_.find(id); known != captures_.end()) return known->second;

  auto capture = std::make_shared<Capture>();
  capture->id = id;
  retain_in_capture(stream, std::shared_ptr<void>(nullptr, [capture](void*) {
                      capture->gone = true;
                      a_graph_has_gone = true;
                    }));
  return captures_[id] = capture;
}

void GraphHolds::add(Hold& hold, std::shared_ptr<Allocator> owner) {
  const std::scoped_lock lock(mutex_);
  holds_.push_back(std::move(hold));
  owner_.swap(owner);
}

void GraphHolds::add_reusable(Hold& hold, const StreamState& stream,
                              std::shared_ptr<Allocator> owner) {
  const ReuseKey key{hold.entry.capture->id, stream.key(), hold.entry.extent.bytes};
  const std::scoped_lock lock(mutex_);
  holds_.push_back(std::move(hold));
  owner_.swap(owner);
  attempt("keep a temporary for reuse", [&] { reusable_.emplace(key, std::prev(holds_.end())); });
}

std::optional<Extent> GraphHolds::reuse(const Capture& capture, const StreamState& stream,
                                        std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto best = reusable_.lower_bound({capture.id, stream.key(), bytes});
  if (best == reusable_.end() || best->first > ReuseKey{capture.id, stream.key(), 2 * bytes}) {
    return std::nullopt;
  }
  const Extent extent = best->second->entry.extent;
  holds_.erase(best->second);
  reusable_.erase(best);
  return extent;
}

std::list<Hold> GraphHolds::take_ended() {
  const std::scoped_lock lock(mutex_);
  std::list<Hold> ended;
  for (auto next = holds_.begin(); next != holds_.end();) {
    const auto hold = next++;
    if (has_ended(*hold)) ended.splice(ended.end(), holds_, hold);
  }
  std::erase_if(reusable_, [](const auto& item) { return has_ended(*item.second); });
  std::erase_if(captures_, [](const auto& item) { return item.second->gone.load(); });
  return ended;
}

std::shared_ptr<Allocator> GraphHolds::put_back(std::list<Hold>& holds) noexcept {
  const std::scoped_lock lock(mutex_);
  holds_.splice(holds_.end(), holds);
  return holds_.empty() ? std::move(owner_) : nullptr;
}

std::size_t GraphHolds::bytes() const {
  const std::scoped_lock lock(mutex_);
  std::size_t total = 0;
  for (const Hold& hold : holds_) total += hold.entry.extent.bytes;
  return total;
}

}  // namespace quarry::detail
