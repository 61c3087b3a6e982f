#include "accounting/live_counter.hpp"

#include <algorithm>
#include <cassert>
#include <new>
#include <utility>

#include "support/thread_fence.hpp"

namespace quarry::detail {
namespace {

// Once threads have taken room from each other this often in so short a time, the ceilings may add
// up to a little more than was ever seen live, and the peak becomes an upper bound.
constexpr unsigned conflicts_before_slack = 256;
constexpr std::chrono::milliseconds conflict_window{10};
constexpr std::int64_t slack_divisor = 8;
constexpr std::int64_t slack_per_thread = std::int64_t{64} << 10U;

// Looking at this many threads costs less than a fence on all of them every so many rebalances.
constexpr std::size_t threads_before_parking = 16;
constexpr std::uint64_t parking_period = 256;

constexpr int spins = 100;
constexpr double share_left_to_others = 0.75;

}  // namespace

LiveCounter::~LiveCounter() {
  for (std::size_t index = 0; index < ThreadSlot::used().size(); index += group_size) {
    delete groups_[index / group_size].load(std::memory_order_relaxed);
  }
}

template <class Visit>
void LiveCounter::for_each_thread(const Visit& visit) const {
  const std::size_t used = ThreadSlot::used().size();
  for (std::size_t index = 0; index < used; ++index) {
    if (Group* group = groups_[index / group_size]) visit((*group)[index % group_size]);
  }
  visit(slotless_);
}

template <class Visit>
void LiveCounter::for_each_active(const Visit& visit) const {
  assert(mutex_.is_held());
  for (ThreadCounts* counts = first_active_; counts != nullptr; counts = counts->next_active) {
    visit(*counts);
  }
}

std::unique_lock<Mutex> LiveCounter::lock() const noexcept {
  // Spin first: the lock is held for a microsecond, and going to sleep takes fifty.
  std::unique_lock lock(mutex_, std::defer_lock);
  for (int tries = 0; tries < spins; ++tries) {
    if (lock.try_lock()) return lock;
  }
  lock.lock();
  return lock;
}

LiveCounter::ThreadCounts& LiveCounter::activate_mine() noexcept {
  assert(mutex_.is_held());
  if (const ThreadSlot* slot = ThreadSlot::mine(); slot != nullptr && find_mine() == nullptr) {
    groups_[slot->index / group_size] = new (std::nothrow) Group{};
  }
  ThreadCounts& mine = find_mine() != nullptr ? *find_mine() : slotless_;
  if (read(mine.ceiling) == parked) {
    parked_bytes_ -= mine.live_when_parked;
    mine.ceiling.store(read(mine.live), std::memory_order_relaxed);
    mine.next_active = std::exchange(first_active_, &mine);
    ++active_count_;
  }
  return mine;
}

void LiveCounter::unpark() noexcept {
  const auto locked = lock();
  activate_mine();
}

void LiveCounter::park_idle_threads(const ThreadCounts& mine) noexcept {
  ThreadCounts* idle = nullptr;
  for (ThreadCounts** link = &first_active_; *link != nullptr;) {
    ThreadCounts& counts = **link;
    const std::int64_t requests = read(counts.allocations) + read(counts.deallocations);
    if (std::exchange(counts.requests_seen, requests) != requests || &counts == &mine) {
      link = &counts.next_active;
      continue;
    }
    counts.ceiling.store(parked, std::memory_order_relaxed);
    *link = std::exchange(counts.next_active, std::exchange(idle, &counts));
    --active_count_;
  }
  // A thread that is in a request just now then either sees that it is parked, or has been seen.
  if (idle != nullptr) fence_all_threads();
  for (; idle != nullptr; idle = idle->next_active) {
    parked_bytes_ += idle->live_when_parked = read(idle->live);
  }
}

LiveCounter::Sums LiveCounter::sum(const ThreadCounts* mine) const noexcept {
  Sums sums{.live = parked_bytes_};
  for_each_active([&](const ThreadCounts& counts) {
    const std::int64_t live = read(counts.live);
    sums.live += live;
    if (&counts != mine) sums.unused += std::max<std::int64_t>(read(counts.ceiling) - live, 0);
  });
  return sums;
}

bool LiveCounter::has_room_in_total(std::int64_t bytes) const noexcept {
  const auto locked = lock();
  return sum(nullptr).live + bytes <= limit_;
}

bool LiveCounter::add_slowly(std::int64_t bytes) noexcept {
  const auto locked = lock();
  ThreadCounts& mine = activate_mine();
  if (!fits(mine, bytes) && peak_ + bytes > limit_ / 2) {
    if (const Sums sums = sum(&mine); sums.live + sums.unused + bytes > limit_) {
      lower_other_ceilings(&mine, 0);
      if (const Sums now = sum(&mine); now.live + now.unused + bytes > limit_) return false;
    }
  }
  increase(mine.allocations, 1);
  increase(mine.live, bytes);
  if (!fits(mine, 0)) rebalance(mine);
  return true;
}

void LiveCounter::change(Change change) noexcept {
  const auto locked = lock();
  ThreadCounts& mine = activate_mine();
  // The ceiling may have been lowered just as the last block was added, which may have set a peak.
  if (!fits(mine, 0)) rebalance(mine);
  increase(mine.allocations, change.allocations);
  increase(mine.deallocations, change.frees);
  increase(mine.live, change.bytes);
  if (!fits(mine, 0)) rebalance(mine);
}

void LiveCounter::lower_other_ceilings(const ThreadCounts* mine, double share_kept) noexcept {
  std::int64_t promised = parked_bytes_;
  bool lowered = false;
  for_each_active([&](ThreadCounts& counts) {
    const std::int64_t live = read(counts.live);
    const std::int64_t room = std::max<std::int64_t>(read(counts.ceiling) - live, 0);
    promised += live + room;
    if (&counts == mine || room == 0) return;
    const auto left = static_cast<std::int64_t>(static_cast<double>(room) * share_kept);
    counts.ceiling.store(live + left, std::memory_order_relaxed);
    lowered = true;
  });
  // A thread may be using its old room just now. Near the limit, `sum` must be sure to see that.
  if (lowered && promised + peak_ > limit_ / 2) fence_all_threads();
}

void LiveCounter::rebalance(ThreadCounts& mine) noexcept {
  assert(mutex_.is_held());
  if (active_count_ > threads_before_parking && ++rebalances_ % parking_period == 0 &&
      can_fence_all_threads()) {
    park_idle_threads(mine);
  }
  Sums sums = sum(&mine);
  if (sums.live > highest_seen_) ++peak_version_;
  highest_seen_ = std::max(highest_seen_, sums.live);
  std::int64_t allowed = highest_seen_;
  if (conflicts_ > conflicts_before_slack) {
    allowed += highest_seen_ / slack_divisor + slack_per_thread * std::ssize(ThreadSlot::used());
  }
  allowed = std::max(std::min(allowed, limit_), sums.live);
  if (sums.live + sums.unused > allowed) {
    // Take more room than needed, so that this thread need not come back for its next block.
    lower_other_ceilings(&mine, share_left_to_others * static_cast<double>(allowed - sums.live) /
                                    static_cast<double>(sums.unused));
    sums = sum(&mine);
    count_conflict();
    peak_ = std::max(peak_, allowed);
  }
  const std::int64_t promised = sums.live + sums.unused;
  peak_ = std::max(peak_, promised);
  if (read(room_above_peak_) != limit_ - peak_) room_above_peak_ = limit_ - peak_;
  const std::int64_t room = std::max<std::int64_t>(std::min(peak_, limit_) - promised, 0);
  mine.ceiling.store(read(mine.live) + room, std::memory_order_relaxed);
}

void LiveCounter::set_limit(std::optional<std::size_t> bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  constexpr std::size_t none = std::numeric_limits<std::int64_t>::max();
  limit_ = static_cast<std::int64_t>(std::min(bytes.value_or(none), none));
  room_above_peak_ = limit_ - peak_;
  if (limit_ < peak_) lower_other_ceilings(nullptr, 0);
}

std::size_t LiveCounter::highest_seen() const noexcept {
  const std::scoped_lock lock(mutex_);
  return highest_seen_;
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
  peak_ = parked_bytes_;
  for_each_active([&](ThreadCounts& counts) {
    const std::int64_t live = read(counts.live);
    counts.ceiling.store(live, std::memory_order_relaxed);
    peak_ += live;
  });
  highest_seen_ = peak_;
  conflicts_ = 0;
  ++peak_version_;
}

void LiveCounter::clear() noexcept {
  for_each_thread([](ThreadCounts& counts) {
    counts.live = counts.allocations = counts.deallocations = counts.live_when_parked = 0;
  });
  parked_bytes_ = 0;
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
