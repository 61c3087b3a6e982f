#pragma once

#include <array>
#include <atomic>
#include <list>
#include <span>
#include <unordered_map>

#include "pool/placement/waste_rules.hpp"
#include "pool/stream_cache.hpp"

namespace quarry::detail {

/// Finds each stream's cache, and adds up their counts. All but `find` needs the pool's mutex.
class StreamCaches {
 public:
  using List = std::list<StreamCache>;

  StreamCaches(AddressMap& addresses, NodeStore& store, WasteRules& rules) noexcept
      : addresses_(addresses), store_(store), rules_(rules) {}

  /// The cache that `key` had a moment ago, or null. Check its key again once it is locked.
  [[nodiscard]] StreamCache* find(std::uint64_t key) const noexcept {
    for (const Slot& slot : std::span(slots_).subspan(first_slot(key), slots_per_key)) {
      if (slot.key.load(std::memory_order_acquire) == key) return slot.cache.load();
    }
    return nullptr;
  }

  [[nodiscard]] bool contains(std::uint64_t key) const { return by_key_.contains(key); }

  /// The stream's cache, made if need be. `state` is null for a bare stream.
  [[nodiscard]] StreamCache& of(std::uint64_t key, StreamState* state);

  /// The caches, from the one that has gone longest without a slow request or a visit.
  [[nodiscard]] List& queue() noexcept { return active_; }

  /// Orders the queue by slow requests alone. The first stream then has the oldest work, and so is
  /// the one to wait for.
  void sort_by_age() noexcept;

  /// Sends a locked cache to the back of the queue, or retires it if it is empty and seems dead.
  void requeue(List::iterator place) noexcept;

  /// Adds a locked cache's counts to the totals.
  void report(StreamCache& cache) noexcept;

  void count_free_without_cache(std::size_t size) noexcept {
    other_bytes_ -= static_cast<std::int64_t>(size);
  }

  [[nodiscard]] std::size_t live_bytes() const noexcept;

  /// As last reported: each stream may have allocated `Policy::report_period` more.
  [[nodiscard]] std::size_t live_blocks() const noexcept {
    return std::max<std::int64_t>(blocks_, 0);
  }

 private:
  struct Slot {
    std::atomic<std::uint64_t> key{StreamCache::no_stream};
    std::atomic<StreamCache*> cache{nullptr};
  };

  static constexpr unsigned slot_bits = 11;
  static constexpr std::size_t slots_per_key = 4;

  static std::size_t first_slot(std::uint64_t key) noexcept {
    return hash(key) >> (64 - slot_bits);
  }

  std::array<Slot, (1U << slot_bits) + slots_per_key> slots_{};
  alignas(thread_spacing) AddressMap& addresses_;
  NodeStore& store_;
  WasteRules& rules_;
  List active_;
  List retired_;  // No cache is destroyed before the pool, since a thread may be about to lock it.
  std::unordered_map<std::uint64_t, List::iterator> by_key_;
  std::int64_t other_bytes_ = 0;  // The live bytes that no active cache counts.
  std::int64_t blocks_ = 0;
};

}  // namespace quarry::detail
