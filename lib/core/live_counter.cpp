#include "core/live_counter.hpp"

#include <algorithm>
#include <new>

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

LiveCounter::~LiveCounter() {
  for (const auto& group : groups_) delete group.load(std::memory_order_relaxed);
}

template <class Visit>
void LiveCounter::for_each_thread(const Visit& visit) const {
  const std::size_t used = ThreadSlot::used().size();
  for (std::size_t index = 0; index < used; ++index) {
    if (Group* group = groups_[index / group_size]) visit((*group)[index % group_size]);
  }
  visit(slotless_);
}

void LiveCounter::count_slowly(std::int64_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  if (const ThreadSlot* slot = ThreadSlot::mine(); slot != nullptr && find_mine() == nullptr) {
    groups_[slot->index / group_size] = new (std::nothrow) Group{};
  }
  ThreadCounts* const mine = find_mine();
  ThreadCounts& counts = mine != nullptr ? *mine : slotless_;
  increase(bytes > 0 ? counts.allocations : counts.deallocations, 1);
  if (increase(counts.live, bytes) > read(counts.ceiling)) rebalance(counts);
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
  const auto each_other = [&](const auto& visit) {
    for_each_thread([&](ThreadCounts& counts) {
      const std::int64_t live = read(counts.live);
      if (&counts != &mine) {
        visit(counts, live, std::max<std::int64_t>(read(counts.ceiling) - live, 0));
      }
    });
  };

  std::int64_t total = read(mine.live);
  std::int64_t unused = 0;
  each_other([&](ThreadCounts& /*counts*/, std::int64_t live, std::int64_t room) {
    total += live;
    unused += room;
  });
  if (total > highest_seen_) ++peak_version_;
  highest_seen_ = std::max(highest_seen_, total);
  std::int64_t allowed = highest_seen_;
  if (conflicts_ > conflicts_before_slack) {
    allowed += highest_seen_ / slack_divisor + slack_per_thread * std::ssize(ThreadSlot::used());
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

void LiveCounter::reset_peak() noexcept {
  const std::scoped_lock lock(mutex_);
  peak_ = 0;
  for_each_thread([&](ThreadCounts& counts) {
    const std::int64_t live = read(counts.live);
    counts.ceiling.store(live, std::memory_order_relaxed);
    peak_ += live;
  });
  highest_seen_ = peak_;
  conflicts_ = 0;
  ++peak_version_;
}

void LiveCounter::clear() noexcept {
  for_each_thread(
      [](ThreadCounts& counts) { counts.live = counts.allocations = counts.deallocations = 0; });
  reset_peak();
}

Stats LiveCounter::stats() const {
  const std::scoped_lock lock(mutex_);
  std::int64_t live = 0;
  Stats stats;
  for_each_thread([&](const ThreadCounts& counts) {
    live += read(counts.live);
    stats.allocations += read(counts.allocations);
    stats.deallocations += read(counts.deallocations);
  });
  // Read while threads are at work, a block's free can be seen without its allocation.
  stats.live_bytes = std::max<std::int64_t>(live, 0);
  stats.peak_live_bytes = std::max(peak_, live);
  return stats;
}

}  // namespace quarry::detail
