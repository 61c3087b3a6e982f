#pragma once

#include <atomic>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "pool/placement/demand.hpp"
#include "pool/stream_cache.hpp"

namespace quarry::detail {

/// Finds each stream's cache, and adds up their counts. All but `find` needs the pool's mutex.
class StreamCaches {
 public:
  using List = std::list<StreamCache>;

  StreamCaches(const Epoch& epoch, const AddressMap& addresses, NodeStore& store, Demand& demand);

  /// The cache that `key` had a moment ago, or null. Check its key again once it is locked.
  [[nodiscard]] StreamCache* find(std::uint64_t key) const noexcept {
    for (const Slot& slot : slots_for(key)) {
      if (slot.key.load(std::memory_order_acquire) == key) return slot.cache.load();
    }
    return nullptr;
  }

  /// The cache with that key, or null.
  [[nodiscard]] StreamCache* existing(std::uint64_t key) const {
    const auto found = by_key_.find(key);
    return found != by_key_.end() ? &*found->second : nullptr;
  }

  /// The cache with that key, made if need be. `state` is null for a bare stream.
  [[nodiscard]] StreamCache& of(std::uint64_t key, Arena& arena, CUstream handle,
                                StreamState* state);

  /// The caches, from the one that has gone longest without a slow request or a visit.
  [[nodiscard]] List& queue() noexcept { return active_; }
  [[nodiscard]] std::size_t size() const noexcept { return active_.size(); }

  /// Orders the queue by slow requests alone. The first stream then has the oldest work, and so is
  /// the one to wait for.
  void sort_by_age() noexcept;

  /// Sends a locked cache to the back of the queue, or retires it if it is empty and seems dead.
  void requeue(List::iterator place) noexcept;

  /// Streams that have long been idle may have used up the allowance of unfenced frees. If this one
  /// has recorded many fences, it fences theirs. No cache may be locked.
  void make_room_for_frees_of(StreamCache& own) noexcept;

  /// Sends the next requests down the slow path, in the arenas that allow no other.
  void close_fast_paths() noexcept;

  /// Adds a locked cache's counts to the totals.
  void report(StreamCache& cache) noexcept;

  void count_free_without_cache(std::size_t size) noexcept {
    other_bytes_ -= static_cast<std::int64_t>(size);
    --blocks_;
  }

  /// It looks at every cache.
  [[nodiscard]] std::size_t live_bytes() const noexcept;

  /// As last reported: each stream may have allocated `StreamCache::report_period` more.
  [[nodiscard]] std::size_t live_blocks() const noexcept {
    return std::max<std::int64_t>(blocks_, 0);
  }

 private:
  struct Slot {
    std::atomic<std::uint64_t> key{StreamCache::no_stream};
    std::atomic<StreamCache*> cache{nullptr};
  };

  static constexpr std::size_t slots_per_key = 4;

  // A new table is larger, and is stored before its shift. So a stale shift stays within it.
  [[nodiscard]] std::span<Slot, slots_per_key> slots_for(std::uint64_t key) const noexcept {
    const std::size_t first = hash(key) >> shift_.load(std::memory_order_acquire);
    return std::span<Slot, slots_per_key>(slots_.load(std::memory_order_acquire) + first,
                                          slots_per_key);
  }

  void add_table(std::size_t slots);

  std::atomic<Slot*> slots_{nullptr};
  std::atomic<int> shift_{0};
  alignas(thread_spacing) std::atomic<std::size_t> delayed_bytes_{0};  // Of all `PendingFrees`.
  alignas(thread_spacing) const Epoch epoch_;
  const AddressMap& addresses_;
  NodeStore& store_;
  Demand& demand_;
  // No table and no cache is destroyed before the pool, since a thread may be about to use it.
  std::vector<std::vector<Slot>> tables_;
  List active_;
  std::array<List, Arenas::most> retired_;
  std::unordered_map<std::uint64_t, List::iterator> by_key_;
  std::int64_t other_bytes_ = 0;  // The live bytes that no active cache counts.
  std::int64_t blocks_ = 0;
};

}  // namespace quarry::detail
