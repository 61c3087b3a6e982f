#include "pool/stream_caches.hpp"

#include <algorithm>
#include <bit>

namespace quarry::detail {
namespace {

/// Empty unless `cudaFreeAsync` may free blocks on it. A bare stream may block, unknown to the
/// pool.
std::optional<OrderedStream> program_stream(std::uint64_t key, CUstream handle,
                                            const StreamState* state) noexcept {
  using enum OrderedStream::Kind;
  if (state != nullptr) return state->program_stream();
  if (!Sight::has_hooks()) return std::nullopt;
  if (handle == CU_STREAM_LEGACY) return OrderedStream{key, legacy};
  return OrderedStream{key, handle == CU_STREAM_PER_THREAD ? blocking : non_blocking};
}

}  // namespace

StreamCaches::StreamCaches(const Epoch& epoch, const AddressMap& addresses, NodeStore& store,
                           Demand& demand)
    : epoch_(epoch), addresses_(addresses), store_(store), demand_(demand) {
  add_table(256);
}

// It starts empty, and each stream enters it with its next request.
void StreamCaches::add_table(std::size_t slots) {
  slots_ = tables_.emplace_back(slots + slots_per_key).data();
  shift_ = std::countl_zero(slots) + 1;
}

StreamCache& StreamCaches::of(std::uint64_t key, Arena& arena, CUstream handle,
                              StreamState* state) {
  auto found = by_key_.find(key);
  if (found == by_key_.end()) {
    const std::size_t slots = tables_.back().size() - slots_per_key;
    if (active_.size() * slots_per_key > slots) add_table(4 * slots);
    const std::optional<OrderedStream> stream = program_stream(key, handle, state);
    std::unique_ptr<PendingFrees> pending_frees;
    if (stream && arena.number == general_arena && !epoch_.is_host())
      pending_frees = std::make_unique<PendingFrees>(*stream, addresses_, delayed_bytes_);
    List& retired = retired_[arena.number];
    if (retired.empty()) retired.emplace_back(arena, addresses_, store_);
    found = by_key_.emplace(key, retired.begin()).first;
    active_.splice(active_.end(), retired, retired.begin());
    const std::scoped_lock lock(active_.back().lock);
    active_.back().key = key;
    active_.back().pending_frees = std::move(pending_frees);
    active_.back().open_fast_path();
    if (state != nullptr) active_.back().state = state->shared_from_this();
  }
  active_.splice(active_.end(), active_, found->second);
  StreamCache& cache = active_.back();
  cache.was_used = true;
  cache.thread = ThreadSlot::mine();
  if (find(key) == &cache) return cache;

  const std::span slots = slots_for(key);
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
  // A live block may lie in the memory of a pending free.
  if (!seems_dead || cache.requests != 0 || !cache.heap.empty() || cache.has_sealed() ||
      (cache.pending_frees != nullptr && cache.is_busy(PendingFrees::everywhere, epoch_))) {
    return active_.splice(active_.end(), active_, place);
  }
  by_key_.erase(cache.key.exchange(StreamCache::no_stream));
  other_bytes_ += cache.live_bytes.exchange(0);
  cache.state = nullptr;
  cache.event = nullptr;
  cache.has_unmarked_free = false;
  cache.pending_frees = nullptr;
  cache.sealed = nullptr;
  cache.loss.reset();
  cache.reported_frees = 0;
  cache.set_sharing(false);
  cache.taken_bytes = 0;
  List& retired = retired_[cache.arena.number];
  retired.splice(retired.begin(), active_, place);
}

void StreamCaches::make_room_for_frees_of(StreamCache& own) noexcept {
  constexpr std::size_t fences_per_look = 256;  // A look may interrupt another thread.
  if (own.fenced_frees < fences_per_look * active_.size() || delayed_bytes_ == 0) return;
  own.fenced_frees = 0;
  for (StreamCache& cache : active_) {
    if (&cache == &own || cache.pending_frees == nullptr) continue;
    const std::scoped_lock lock(cache.lock);
    std::ignore = cache.pending_work(epoch_);
    cache.pending_frees->forget_late_fences();
  }
}

void StreamCaches::close_fast_paths() noexcept {
  for (StreamCache& cache : active_) {
    if (cache.arena.allows_fast_path()) continue;
    const std::scoped_lock lock(cache.lock);
    cache.close_fast_path();
  }
}

void StreamCaches::report(StreamCache& cache) noexcept {
  cache.was_used = cache.was_used || cache.allocations + cache.frees != 0;
  cache.reported_frees += cache.frees;
  if (cache.allocations != 0) demand_.note_allocations(cache.allocations);
  blocks_ += static_cast<std::int64_t>(std::exchange(cache.allocations, 0) -
                                       std::exchange(cache.frees, 0));
}

std::size_t StreamCaches::live_bytes() const noexcept {
  std::int64_t live = other_bytes_;
  for (const StreamCache& cache : active_) live += cache.live_bytes.load(std::memory_order_relaxed);
  return std::max<std::int64_t>(live, 0);
}

}  // namespace quarry::detail
