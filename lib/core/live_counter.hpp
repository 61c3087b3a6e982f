#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include <quarry/allocator.hpp>

#include "support/thread_slot.hpp"

namespace quarry::detail {

/// Counts live bytes and their peak, without threads sharing a cache line.
///
/// Each thread counts its own blocks and has a ceiling. The ceilings add up to no more than the
/// peak, so a thread that is below its ceiling cannot have set a new peak, and takes no lock.
class LiveCounter {
 public:
  void add(std::size_t bytes) noexcept {
    const ThreadSlot* slot = ThreadSlot::mine();
    if (slot == nullptr) [[unlikely]] {
      return count_without_slot(static_cast<std::int64_t>(bytes));
    }
    ThreadCounts& counts = threads_[slot->index];
    increase(counts.allocations, 1);
    if (increase(counts.live, static_cast<std::int64_t>(bytes)) > read(counts.ceiling))
        [[unlikely]] {
      raise_ceiling(counts);
    }
  }

  void remove(std::size_t bytes) noexcept {
    const ThreadSlot* slot = ThreadSlot::mine();
    if (slot == nullptr) [[unlikely]] {
      return count_without_slot(-static_cast<std::int64_t>(bytes));
    }
    ThreadCounts& counts = threads_[slot->index];
    if (read(counts.live) > read(counts.ceiling)) [[unlikely]] {
      raise_ceiling(counts);  // The ceiling was lowered just as the last block was added.
    }
    increase(counts.deallocations, 1);
    increase(counts.live, -static_cast<std::int64_t>(bytes));
  }

  /// The counters of `Stats` that are about live blocks.
  [[nodiscard]] Stats stats() const;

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

  void count_without_slot(std::int64_t bytes) noexcept;
  void raise_ceiling(ThreadCounts& mine) noexcept;
  void rebalance(ThreadCounts& mine) noexcept;
  void count_conflict() noexcept;

  std::array<ThreadCounts, ThreadSlot::capacity> threads_{};
  ThreadCounts slotless_{};

  mutable std::mutex mutex_;
  std::int64_t highest_seen_ = 0;
  std::int64_t peak_ = 0;
  unsigned conflicts_ = 0;
  std::chrono::steady_clock::time_point window_start_;
};

}  // namespace quarry::detail
