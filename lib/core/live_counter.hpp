#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include <quarry/allocator.hpp>

#include "support/mutex.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

/// Counts live bytes and their peak, without threads sharing a cache line.
///
/// Each thread counts its own blocks and has a ceiling. The ceilings add up to no more than the
/// peak, so a thread that is below its ceiling cannot have set a new peak, and takes no lock.
class LiveCounter {
 public:
  LiveCounter() = default;
  ~LiveCounter();

  void add(std::size_t bytes) noexcept {
    ThreadCounts* const mine = find_mine();
    if (mine == nullptr) [[unlikely]] {
      return count_slowly(static_cast<std::int64_t>(bytes));
    }
    ThreadCounts& counts = *mine;
    increase(counts.allocations, 1);
    if (increase(counts.live, static_cast<std::int64_t>(bytes)) > read(counts.ceiling))
        [[unlikely]] {
      raise_ceiling(counts);
    }
  }

  void remove(std::size_t bytes) noexcept {
    ThreadCounts* const mine = find_mine();
    if (mine == nullptr) [[unlikely]] {
      return count_slowly(-static_cast<std::int64_t>(bytes));
    }
    ThreadCounts& counts = *mine;
    if (read(counts.live) > read(counts.ceiling)) [[unlikely]] {
      raise_ceiling(counts);  // The ceiling was lowered just as the last block was added.
    }
    increase(counts.deallocations, 1);
    increase(counts.live, -static_cast<std::int64_t>(bytes));
  }

  /// The counters of `Stats` that are about live blocks.
  [[nodiscard]] Stats stats() const;

  /// Changes whenever the peak does.
  [[nodiscard]] std::uint64_t peak_version() const noexcept { return peak_version_; }

  /// Lowers the peak to what is live now.
  void reset_peak() noexcept;

  /// Starts again from zero. No other thread may be counting.
  void clear() noexcept;

 private:
  using Counter = std::atomic<std::int64_t>;

  struct alignas(thread_spacing) ThreadCounts {
    Counter live;  // Negative in a thread that frees other threads' blocks.
    Counter ceiling;
    Counter allocations;
    Counter deallocations;
  };

  static std::int64_t read(const Counter& counter) noexcept {
    return counter.load(std::memory_order_relaxed);
  }

  // A counter has one writer, so it needs no atomic addition.
  static std::int64_t increase(Counter& counter, std::int64_t amount) noexcept {
    const std::int64_t value = read(counter) + amount;
    counter.store(value, std::memory_order_relaxed);
    return value;
  }

  // Counts are made a group at a time, so that an allocator that few threads use is quick to make.
  static constexpr std::size_t group_size = 16;
  using Group = std::array<ThreadCounts, group_size>;

  ThreadCounts* find_mine() const noexcept {
    const ThreadSlot* slot = ThreadSlot::mine();
    if (slot == nullptr) [[unlikely]] {
      return nullptr;
    }
    Group* group = groups_[slot->index / group_size].load(std::memory_order_acquire);
    return group != nullptr ? &(*group)[slot->index % group_size] : nullptr;
  }

  template <class Visit>
  void for_each_thread(const Visit& visit) const;
  void count_slowly(std::int64_t bytes) noexcept;
  void raise_ceiling(ThreadCounts& mine) noexcept;
  void rebalance(ThreadCounts& mine) noexcept;
  void count_conflict() noexcept;

  std::array<std::atomic<Group*>, ThreadSlot::capacity / group_size> groups_{};
  mutable ThreadCounts slotless_{};

  mutable Mutex mutex_;
  std::int64_t highest_seen_ = 0;
  std::int64_t peak_ = 0;
  std::atomic<std::uint64_t> peak_version_{0};
  unsigned conflicts_ = 0;
  std::chrono::steady_clock::time_point window_start_;
};

}  // namespace quarry::detail
