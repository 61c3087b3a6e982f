#pragma once

#include <algorithm>
#include <cassert>
#include <mutex>
#include <optional>
#include <ranges>
#include <vector>

#include "pool/stream_cache.hpp"
#include "support/fair_mutex.hpp"
#include "support/mutex.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// Neither is held while the host waits for the device.
struct PoolMutexes {
  ForkSafe<FairMutex> mapping;  ///< Taken first, and held while the device maps or unmaps.
  Mutex records;                ///< The pool's mutex. Its holder may lock any streams' caches.
};

/// Holds the pool's mutex, and perhaps its mapping mutex and one stream's cache.
class PoolLock {
 public:
  explicit PoolLock(PoolMutexes& mutexes) noexcept
      : mapping_(mutexes.mapping, std::defer_lock), records_(mutexes.records) {}

  PoolLock(PoolLock&& other) noexcept = default;
  PoolLock& operator=(PoolLock&&) = delete;
  ~PoolLock() = default;

  /// Takes the mapping mutex too. Returns whether other threads went on meanwhile.
  bool lock_mapping() noexcept {
    if (may_map() || mapping_.try_lock()) return false;
    unlocked([&] { mapping_.lock(); });
    return true;
  }

  [[nodiscard]] bool may_map() const noexcept { return mapping_.owns_lock(); }

  /// Lets other threads go on during `call`, unless they need to map.
  template <class Call>
  auto unlocked(const Call& call) -> decltype(call()) {
    if (cache_lock_) cache_lock_.unlock();
    records_.unlock();
    const AtScopeEnd relock([&] {
      records_.lock();
      if (cache_lock_.mutex() != nullptr) cache_lock_.lock();
    });
    return call();
  }

  /// Lets all other threads go on during `call`, which may wait for the device. It must hold the
  /// mapping mutex, and no cache.
  template <class Call>
  void without_any_lock(const Call& call) {
    unlocked([&] {
      mapping_.unlock();
      const AtScopeEnd relock([&] { mapping_.lock(); });
      call();
    });
  }

 protected:
  void lock_cache(StreamCache& cache) noexcept { cache_lock_ = std::unique_lock(cache.lock); }

 private:
  std::unique_lock<ForkSafe<FairMutex>> mapping_;
  std::unique_lock<Mutex> records_;
  std::unique_lock<BiasedLock> cache_lock_;
};

/// A part of one of another stream's free ranges.
struct Piece {
  FreeSet* set;
  std::uintptr_t range_start;
  Range part;
};

/// Those of one range are in the order of their addresses.
using Pieces = std::vector<Piece>;

/// An allocation, a free or a change of size on the slow path. It holds its stream's cache.
class Request : public PoolLock {
 public:
  Request(PoolLock lock, StreamCache& cache, CUstream stream, std::size_t size,
          unsigned size_class) noexcept
      : PoolLock(std::move(lock)),
        cache(cache),
        stream(stream),
        size(size),
        size_class(size_class) {
    lock_cache(cache);
    ++cache.requests;
  }

  ~Request() { --cache.requests; }

  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  /// As `lock_mapping`, but throws if another thread has begun to move the arena meanwhile.
  bool begin_mapping() {
    const bool has_paused = lock_mapping();
    cache.arena.require_open();
    return has_paused;
  }

  /// The stream's own free ranges of the request's class.
  [[nodiscard]] FreeSet& own() const noexcept { return cache.heap.of_class(size_class); }

  [[nodiscard]] Owner owner() const noexcept { return cache.heap.owner_of(size_class); }

  /// Whether the block goes where it fits best in the idle heap too. See `set_sharing`.
  [[nodiscard]] bool is_shared() const noexcept { return cache.is_sharing && size_class == 0; }

  /// How much to take for the stream, the block included. It doubles what the stream has taken, so
  /// that a busy stream soon has memory of its own, and a quiet one does not.
  [[nodiscard]] std::size_t run() const noexcept {
    return is_shared() ? size : std::max(size, cache.taken_bytes);
  }

  /// Moves `pieces` into the stream's heap, and makes it wait for the `work` on them.
  void take(const Epoch& epoch, const Pieces& pieces, const PendingWork& work) const {
    std::vector<Range> homes(pieces.size());
    std::ranges::transform(pieces, homes.begin(), &Piece::part);
    cache.wait_to_take(epoch, stream, work, std::move(homes), size);
    // From the back, so that each range keeps its start.
    for (const Piece& piece : std::views::reverse(pieces)) {
      piece.set->carve(piece.range_start, piece.part);
      cache.heap.put(piece.part);
    }
  }

  StreamCache& cache;
  CUstream stream;
  std::size_t size;
  const unsigned size_class;
  std::size_t live_bytes = 0;  ///< Those of the pool if it succeeds. 0 until they are counted.
  std::size_t refused_bytes = FreeSet::all;  ///< The least growth that the device has refused it.
  bool has_spared_the_device = false;  ///< Whether it took the device's free memory for an answer.
  bool insists = false;  ///< Whether it has then found no other memory, and asks the device.
  bool is_hard_pressed = false;  ///< Whether it has come to joining all the free memory.
  /// If the request fails, it is worth trying again once this has finished.
  std::optional<PendingWork> awaited;
  bool has_waited = false;  ///< Whether it is such a later try.
};

}  // namespace quarry::detail
