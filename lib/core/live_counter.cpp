#include "core/live_counter.hpp"

#include <algorithm>
#include <span>

namespace quarry::detail {
namespace {

// Once threads have taken room from each other this often in so short a time, the ceilings may add
// up to a little more than was ever seen live, and the peak becomes an upper bound.
constexpr unsigned conflicts_before_slack = 256;
constexpr std::chrono::milliseconds conflict_window{10};
constexpr std::int64_t slack_divisor = 8;
constexpr std::int64_t slack_per_thread = std::int64_t{64} << 10U;

constexpr int spins = 100;
constexpr double share_left_to_others = 0.75;

}  // namespace

void LiveCounter::count_without_slot(std::int64_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  increase(bytes > 0 ? slotless_.allocations : slotless_.deallocations, 1);
  if (increase(slotless_.live, bytes) > read(slotless_.ceiling)) rebalance(slotless_);
}

void LiveCounter::raise_ceiling(ThreadCounts& mine) noexcept {
  // Spin first: the lock is held for a microsecond, and going to sleep takes fifty.
  std::unique_lock lock(mutex_, std::defer_lock);
  for (int tries = 0; tries < spins; ++tries) {
    if (lock.try_lock()) return rebalance(mine);
  }
  lock.lock();
  rebalance(mine);
}

void LiveCounter::rebalance(ThreadCounts& mine) noexcept {
  const std::span threads(threads_.data(), ThreadSlot::used());
  const auto each_other = [&](const auto& visit) {
    const auto visit_other = [&](ThreadCounts& counts) {
      const std::int64_t live = read(counts.live);
      if (&counts != &mine) {
        visit(counts, live, std::max<std::int64_t>(read(counts.ceiling) - live, 0));
      }
    };
    std::ranges::for_each(threads, visit_other);
    visit_other(slotless_);
  };

  std::int64_t total = read(mine.live);
  std::int64_t unused = 0;
  each_other([&](ThreadCounts& /*counts*/, std::int64_t live, std::int64_t room) {
    total += live;
    unused += room;
  });
  highest_seen_ = std::max(highest_seen_, total);
  std::int64_t allowed = highest_seen_;
  if (conflicts_ > conflicts_before_slack) {
    allowed += highest_seen_ / slack_divisor + slack_per_thread * std::ssize(threads);
  }

  if (total + unused > allowed) {
    // Take more room than needed, so that this thread need not come back for its next block.
    const double kept =
        share_left_to_others * static_cast<double>(allowed - total) / static_cast<double>(unused);
    unused = 0;
    each_other([&](ThreadCounts& counts, std::int64_t live, std::int64_t room) {
      const auto left = static_cast<std::int64_t>(static_cast<double>(room) * kept);
      counts.ceiling.store(live + left, std::memory_order_relaxed);
      unused += left;
    });
    count_conflict();
    peak_ = std::max(peak_, allowed);
  }
  peak_ = std::max(peak_, total + unused);
  mine.ceiling.store(read(mine.live) + peak_ - total - unused, std::memory_order_relaxed);
}

void LiveCounter::count_conflict() noexcept {
  if (conflicts_ > conflicts_before_slack) return;
  const auto now = std::chrono::steady_clock::now();
  if (now > window_start_ + conflict_window) {
    window_start_ = now;
    conflicts_ = 0;
  }
  ++conflicts_;
}

Stats LiveCounter::stats() const {
  const std::scoped_lock lock(mutex_);
  std::int64_t live = 0;
  Stats stats;
  const auto count = [&](const ThreadCounts& counts) {
    live += read(counts.live);
    stats.allocations += read(counts.allocations);
    stats.deallocations += read(counts.deallocations);
  };
  std::ranges::for_each(std::span(threads_.data(), ThreadSlot::used()), count);
  count(slotless_);
  // Read while threads are at work, a block's free can be seen without its allocation.
  stats.live_bytes = std::max<std::int64_t>(live, 0);
  stats.peak_live_bytes = std::max(peak_, live);
  return stats;
}

}  // namespace quarry::detail
