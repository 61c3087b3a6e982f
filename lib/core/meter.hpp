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
/// peak, so a thread below its own cannot have set a new one and need tell nobody.
class Meter {
 public:
  void add(std::size_t bytes) noexcept {
    const ThreadSlot* slot = ThreadSlot::mine();
    if (slot == nullptr) [[unlikely]] {
      return count_without_slot(static_cast<std::int64_t>(bytes));
    }
    Share& share = shares_[slot->index];
    bump(share.allocations, 1);
    if (bump(share.live, static_cast<std::int64_t>(bytes)) > read(share.ceiling)) [[unlikely]] {
      raise(share);
    }
  }

  void remove(std::size_t bytes) noexcept {
    const ThreadSlot* slot = ThreadSlot::mine();
    if (slot == nullptr) [[unlikely]] {
      return count_without_slot(-static_cast<std::int64_t>(bytes));
    }
    Share& share = shares_[slot->index];
    if (read(share.live) > read(share.ceiling)) [[unlikely]] {
      raise(share);  // The ceiling was lowered just as the last block was added.
    }
    bump(share.deallocations, 1);
    bump(share.live, -static_cast<std::int64_t>(bytes));
  }

  /// The counters of `Stats` that are about live blocks.
  [[nodiscard]] Stats stats() const;

 private:
  using Counter = std::atomic<std::int64_t>;

  struct alignas(thread_spacing) Share {
    Counter live;  // Negative in a thread that frees other threads' blocks.
    Counter ceiling;
    Counter allocations;
    Counter deallocations;
  };

  static std::int64_t read(const Counter& counter) noexcept {
    return counter.load(std::memory_order_relaxed);
  }

  // A counter has one writer, so it needs no atomic addition.
  static std::int64_t bump(Counter& counter, std::int64_t amount) noexcept {
    const std::int64_t value = read(counter) + amount;
    counter.store(value, std::memory_order_relaxed);
    return value;
  }

  void count_without_slot(std::int64_t bytes) noexcept;
  void raise(Share& mine) noexcept;
  void share_out(Share& mine) noexcept;
  void note_dispute() noexcept;

  std::array<Share, ThreadSlot::capacity> shares_{};
  Share slotless_{};

  mutable std::mutex mutex_;
  std::int64_t highest_seen_ = 0;
  std::int64_t peak_ = 0;
  unsigned disputes_ = 0;
  std::chrono::steady_clock::time_point window_start_;
};

}  // namespace quarry::detail
