#include "pool/stream_caches.hpp"

#include <algorithm>

namespace quarry::detail {

StreamCache& StreamCaches::of(std::uint64_t key, StreamState* state) {
  auto found = by_key_.find(key);
  if (found == by_key_.end()) {
    if (retired_.empty()) retired_.emplace_back(addresses_, store_);
    found = by_key_.emplace(key, retired_.begin()).first;
    active_.splice(active_.end(), retired_, retired_.begin());
    const std::scoped_lock lock(active_.back().lock);
    active_.back().key = key;
    if (state != nullptr) active_.back().state = state->shared_from_this();
  }
  active_.splice(active_.end(), active_, found->second);
  StreamCache& cache = active_.back();
  cache.was_used = true;
  cache.thread = ThreadSlot::mine();
  if (find(key) == &cache) return cache;

  const std::span slots = std::span(slots_).subspan(first_slot(key), slots_per_key);
  const auto unused = std::ranges::find_if(slots, [&](const Slot& each) {
    return each.key == key || each.cache == nullptr || each.cache.load()->key != each.key;
  });
  Slot& slot = unused != slots.end() ? *unused : slots[key % slots_per_key];
  slot.cache = &cache;
  slot.key = key;
  return cache;
}

void StreamCaches::sort_by_age() noexcept {
  active_.sort([](const StreamCache& first, const StreamCache& second) {
    return first.last_request < second.last_request;
  });
}

void StreamCaches::requeue(List::iterator place) noexcept {
  StreamCache& cache = *place;
  const bool was_used = std::exchange(cache.was_used, false);
  const bool seems_dead = cache.state != nullptr ? cache.has_ended() : !was_used;
  if (seems_dead) cache.heap.empty_stacks();
  if (!seems_dead || cache.requests != 0 || !cache.heap.empty() || cache.has_fenced()) {
    return active_.splice(active_.end(), active_, place);
  }
  by_key_.erase(cache.key.exchange(StreamCache::no_stream));
  other_bytes_ += cache.live_bytes.exchange(0);
  cache.state = nullptr;
  cache.event = nullptr;
  cache.record_failed = false;
  cache.fenced_by = nullptr;
  cache.taken_bytes = 0;
  retired_.splice(retired_.begin(), active_, place);
}

void StreamCaches::report(StreamCache& cache) noexcept {
  cache.was_used = cache.was_used || cache.allocations + cache.frees != 0;
  cache.frees_since_handover += cache.frees;
  rules_.note_allocations(cache.allocations);
  blocks_ += static_cast<std::int64_t>(std::exchange(cache.allocations, 0) -
                                       std::exchange(cache.frees, 0));
}

std::size_t StreamCaches::live_bytes() const noexcept {
  std::int64_t live = other_bytes_;
  for (const StreamCache& cache : active_) live += cache.live_bytes.load(std::memory_order_relaxed);
  return std::max<std::int64_t>(live, 0);
}

}  // namespace quarry::detail
