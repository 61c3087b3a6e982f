#include "core/meter.hpp"

#include <algorithm>
#include <span>

namespace quarry::detail {
namespace {

// Once threads have taken room from each other this often in so short a time, the ceilings may add
// up to a little more than was ever seen live, and the peak becomes an upper bound.
constexpr unsigned disputes_before_slack = 256;
constexpr std::chrono::milliseconds dispute_window{10};
constexpr std::int64_t slack_divisor = 8;
constexpr std::int64_t slack_per_thread = std::int64_t{64} << 10U;

}  // namespace

void Meter::count_without_slot(std::int64_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  bump(bytes > 0 ? slotless_.allocations : slotless_.deallocations, 1);
  if (bump(slotless_.live, bytes) > read(slotless_.ceiling)) share_out(slotless_);
}

void Meter::raise(Share& mine) noexcept {
  // Its holder is done in a microsecond, and going to sleep for it takes fifty.
  std::unique_lock lock(mutex_, std::defer_lock);
  for (int tries = 0; !lock.try_lock();) {
    if (++tries < 100) continue;
    lock.lock();
    break;
  }
  share_out(mine);
}

void Meter::share_out(Share& mine) noexcept {
  const std::span shares(shares_.data(), ThreadSlot::used());
  const auto each_other = [&](const auto& visit) {
    const auto visit_other = [&](Share& share) {
      const std::int64_t live = read(share.live);
      if (&share != &mine)
        visit(share, live, std::max<std::int64_t>(read(share.ceiling) - live, 0));
    };
    std::ranges::for_each(shares, visit_other);
    visit_other(slotless_);
  };

  std::int64_t total = read(mine.live);
  std::int64_t unused = 0;
  each_other([&](Share& /*share*/, std::int64_t live, std::int64_t room) {
    total += live;
    unused += room;
  });
  highest_seen_ = std::max(highest_seen_, total);
  std::int64_t allowed = highest_seen_;
  if (disputes_ > disputes_before_slack) {
    allowed += highest_seen_ / slack_divisor + slack_per_thread * std::ssize(shares);
  }

  if (total + unused > allowed) {
    // Cut deeper than needed, so that this thread is not back with its next block.
    const double kept = 0.75 * static_cast<double>(allowed - total) / static_cast<double>(unused);
    unused = 0;
    each_other([&](Share& share, std::int64_t live, std::int64_t room) {
      const auto left = static_cast<std::int64_t>(static_cast<double>(room) * kept);
      share.ceiling.store(live + left, std::memory_order_relaxed);
      unused += left;
    });
    note_dispute();
    peak_ = std::max(peak_, allowed);
  }
  peak_ = std::max(peak_, total + unused);
  mine.ceiling.store(read(mine.live) + peak_ - total - unused, std::memory_order_relaxed);
}

void Meter::note_dispute() noexcept {
  if (disputes_ > disputes_before_slack) return;
  const auto now = std::chrono::steady_clock::now();
  if (now > window_start_ + dispute_window) {
    window_start_ = now;
    disputes_ = 0;
  }
  ++disputes_;
}

Stats Meter::stats() const {
  const std::scoped_lock lock(mutex_);
  std::int64_t live = 0;
  Stats stats;
  const auto count = [&](const Share& share) {
    live += read(share.live);
    stats.allocations += read(share.allocations);
    stats.deallocations += read(share.deallocations);
  };
  std::ranges::for_each(std::span(shares_.data(), ThreadSlot::used()), count);
  count(slotless_);
  // Read while threads are at work, a block's free can be seen without its allocation.
  stats.live_bytes = std::max<std::int64_t>(live, 0);
  stats.peak_live_bytes = std::max(peak_, live);
  return stats;
}

}  // namespace quarry::detail
