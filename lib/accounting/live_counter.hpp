#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <mutex>
#include <optional>

#include <quarry/allocator.hpp>

#include "support/mutex.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

/// Counts live bytes and their peak, without threads sharing a cache line.
///
/// Each thread counts its own blocks and has a ceiling. The ceilings add up to no more than the
/// peak, so a thread that is below its ceiling cannot have set a new peak, and takes no lock.
///
/// A new peak has to look at every other thread. So threads that have long been idle are *parked*:
/// their bytes are in one total, and their next request takes the lock.
class LiveCounter {
 public:
  LiveCounter() = default;
  ~LiveCounter();

  /// Counts a block, unless that would pass the limit.
  [[nodiscard]] bool add(std::size_t bytes) noexcept {
    const auto amount = static_cast<std::int64_t>(bytes);
    ThreadCounts* const mine = find_mine();
    if (mine == nullptr) [[unlikely]] {
      return add_slowly(amount);
    }
    if (const std::int64_t live = read(mine->live) + amount; live <= read(mine->ceiling))
        [[likely]] {
      mine->live.store(live, std::memory_order_relaxed);
      // Another thread may just have lowered the ceiling, and then calls `fence_all_threads`.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      if (live <= read(mine->ceiling)) [[likely]] {
        increase(mine->allocations, 1);
        return true;
      }
      increase(mine->live, -amount);
    }
    return add_slowly(amount);
  }

  /// Anything but one block that comes or goes.
  struct Change {
    std::int64_t bytes = 0;  ///< Negative if fewer are live.
    std::int64_t allocations = 0;
    std::int64_t frees = 0;
  };

  /// Counts a change, even if it passes the limit. It takes the lock.
  void change(Change change) noexcept;

  void remove(std::size_t bytes) noexcept {
    ThreadCounts* const mine = find_mine();
    if (mine == nullptr || !fits(*mine, 0)) [[unlikely]] {
      return change({.bytes = -static_cast<std::int64_t>(bytes), .frees = 1});
    }
    increase(mine->deallocations, 1);
    increase(mine->live, -static_cast<std::int64_t>(bytes));
    std::atomic_signal_fence(std::memory_order_seq_cst);  // As in `add`.
    if (read(mine->ceiling) == parked) [[unlikely]] {
      unpark();
    }
  }

  /// Whether `add` would succeed as things stand.
  [[nodiscard]] bool has_room_for(std::size_t bytes) const noexcept {
    const auto amount = static_cast<std::int64_t>(bytes);
    if (amount <= read(room_above_peak_)) return true;
    const ThreadCounts* const mine = find_mine();
    return (mine != nullptr && fits(*mine, amount)) || has_room_in_total(amount);
  }

  /// Caps the live bytes from now on. The ceilings then never add up to more.
  void set_limit(std::optional<std::size_t> bytes) noexcept;

  /// The counters of `Stats` that are about live blocks.
  [[nodiscard]] Stats stats() const;

  /// The most that was ever seen live, which with several threads may be below the peak.
  [[nodiscard]] std::size_t highest_seen() const noexcept;

  /// Changes whenever `highest_seen` does.
  [[nodiscard]] std::uint64_t peak_version() const noexcept { return peak_version_; }

  /// Lowers the peak to what is live now.
  void reset_peak() noexcept;

  /// Starts again from zero. No other thread may be counting.
  void clear() noexcept;

 private:
  using Counter = std::atomic<std::int64_t>;

  /// The ceiling of a parked thread, which nothing fits under.
  static constexpr std::int64_t parked = std::numeric_limits<std::int64_t>::min();

  struct alignas(thread_spacing) ThreadCounts {
    Counter live;  // Negative in a thread that frees other threads' blocks.
    Counter ceiling{parked};
    Counter allocations;
    Counter deallocations;
    // Guarded by the mutex.
    ThreadCounts* next_active = nullptr;
    std::int64_t requests_seen = 0;
    std::int64_t live_when_parked = 0;
  };

  static std::int64_t read(const Counter& counter) noexcept {
    return counter.load(std::memory_order_relaxed);
  }

  static bool fits(const ThreadCounts& counts, std::int64_t bytes) noexcept {
    return read(counts.live) + bytes <= read(counts.ceiling);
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
    const ThreadSlot* slot = ThreadSlot::mine_if_claimed();
    if (slot == nullptr) [[unlikely]] {
      return nullptr;
    }
    const std::size_t index = slot->index;
    Group* group = groups_[index / group_size].load(std::memory_order_acquire);
    return group != nullptr ? &(*group)[index % group_size] : nullptr;
  }

  template <class Visit>
  void for_each_thread(const Visit& visit) const;
  template <class Visit>
  void for_each_active(const Visit& visit) const;
  struct Sums {
    std::int64_t live = 0;    ///< Of all threads.
    std::int64_t unused = 0;  ///< The room under the other threads' ceilings.
  };

  [[nodiscard]] std::unique_lock<Mutex> lock() const noexcept;
  ThreadCounts& activate_mine() noexcept;
  void unpark() noexcept;
  void park_idle_threads(const ThreadCounts& mine) noexcept;
  [[nodiscard]] Sums sum(const ThreadCounts* mine) const noexcept;
  [[nodiscard]] bool has_room_in_total(std::int64_t bytes) const noexcept;
  bool add_slowly(std::int64_t bytes) noexcept;
  void lower_other_ceilings(const ThreadCounts* mine, double share_kept) noexcept;
  void rebalance(ThreadCounts& mine) noexcept;
  void count_conflict() noexcept;

  std::array<std::atomic<Group*>, ThreadSlot::capacity / group_size> groups_{};
  Counter room_above_peak_{0};  // Up to the limit.
  mutable ThreadCounts slotless_{};

  mutable Mutex mutex_;
  ThreadCounts* first_active_ = nullptr;
  std::int64_t parked_bytes_ = 0;
  std::size_t active_count_ = 0;
  std::uint64_t rebalances_ = 0;
  std::int64_t highest_seen_ = 0;
  std::int64_t peak_ = 0;
  std::int64_t limit_ = std::numeric_limits<std::int64_t>::max();
  std::atomic<std::uint64_t> peak_version_{0};
  unsigned conflicts_ = 0;
  std::chrono::steady_clock::time_point window_start_;
};

}  // namespace quarry::detail
