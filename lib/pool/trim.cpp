// How the pool gives memory back.

#include <algorithm>
#include <iterator>

#include "pool/pool.hpp"

namespace quarry::detail {

void Pool::trim_to(std::size_t kept_bytes) {
  give_back(kept_bytes, Growth::From::all_arenas);
  residence_.drop_unused_copies();
}

Pool::Trimmed Pool::trim_without_waiting(std::size_t most_bytes, std::size_t kept_bytes) {
  Trimmed trimmed;
  Arena& arena = arenas_[general_arena];
  {
    const PoolLock lock(mutexes_);
    trimmed.has_busy = handover_.collect_from(arena);
    if (most_bytes == 0 || arena.idle.chunk_bytes() == 0) return trimmed;
  }
  const std::size_t idle = idle_bytes();
  if (idle <= kept_bytes) return trimmed;
  {
    const PoolLock lock(mutexes_);
    aliases_.retire_idle();
    search_.forget_demand();
  }
  trimmed.released_bytes = release_idle({.bytes = std::min(most_bytes, idle - kept_bytes),
                                         .most_bytes = most_bytes,
                                         .from = Growth::From::the_general_arena,
                                         .may_regrow = true});
  return trimmed;
}

std::size_t Pool::general_bytes() {
  const PoolLock lock(mutexes_);
  std::size_t bytes = 0;
  for (unsigned size_class = 0; size_class < class_count; ++size_class)
    bytes += addresses_.bytes_of(arenas_[general_arena].idle.owner_of(size_class));
  return bytes;
}

void Pool::give_back(std::size_t kept_bytes, Growth::From which) {
  std::vector<PendingWork> pending;
  std::size_t excess = 0;
  {
    const PoolLock lock(mutexes_);
    const std::size_t most = kept_bytes != 0 ? search_.live_on_device() + kept_bytes : 0;
    if (kept_bytes != 0 && reserved_bytes() <= most) return;
    if (kept_bytes != 0) {
      excess = reserved_bytes() - most;
    } else {
      for (const auto& [home, chunk] : addresses_.chunks()) excess += chunk->home.size;
    }
    pending = handover_.seal_all();
    aliases_.retire_idle();
    std::ranges::copy(table_.pending_work(), std::back_inserter(pending));
  }
  // Memory that another thread sets aside meanwhile needs a later wait, and this trim's with it.
  for (std::size_t waits = 0; !pending.empty() && waits < most_waits; ++waits) {
    for (const PendingWork& work : std::exchange(pending, {})) work.wait();
    const PoolLock lock(mutexes_);
    if (auto work = handover_.unfenced_work()) pending.push_back(std::move(*work));
  }
  {
    const PoolLock lock(mutexes_);
    handover_.collect_all();
    search_.forget_demand();
    assert(std::ranges::all_of(
        arenas_, [&](Arena& arena) { return invariants_hold(arena.unfenced.heap, arena); }));
  }
  release_idle({.bytes = excess, .from = which});
}

std::size_t Pool::release_idle(Growth::Unwanted unwanted) {
  // Other threads get the mapping mutex between batches, each of which takes about 1.5 ms.
  unwanted.count = 32;
  std::size_t total = 0;
  for (bool has_more = true; has_more;) {
    PoolLock lock(mutexes_);
    lock.lock_mapping();
    if (table_.unmap_finished(lock, unwanted.count)) continue;
    const std::size_t released = growth_.release_idle(lock, unwanted);
    unwanted.bytes -= std::min(unwanted.bytes, released);
    unwanted.most_bytes -= released;
    total += released;
    has_more = released != 0;
  }
  store_.trim();
  return total;
}

// It misses a chunk whose parts lie in several heaps.
std::size_t Pool::idle_bytes() {
  std::size_t bytes = 0;
  const auto add = [&](Heap& heap) {
    heap.empty_stacks();
    bytes += heap.chunk_bytes();
  };
  const PoolLock lock(mutexes_);
  Arena& arena = arenas_[general_arena];
  add(arena.idle);
  add(arena.unfenced.heap);
  for (StreamCache& cache : caches_.queue()) {
    if (&cache.arena != &arena) continue;
    const std::scoped_lock cache_lock(cache.lock);
    add(cache.heap);
    if (cache.has_sealed()) add(cache.sealed->heap);
  }
  return bytes;
}

// Free chunks serve a large block as well as new ones would. But a trim also frees addresses, and
// brings a pool back under a limit that was lowered.
bool Pool::gains_from_a_trim(std::size_t bytes) {
  const PoolLock lock(mutexes_);
  return addresses_.class_of(bytes) != large_class ||
         reserved_bytes() > limit().value_or(FreeSet::all) || table_.lacked_addresses ||
         table_.is_congested();
}

}  // namespace quarry::detail
