#include "support/biased_lock.hpp"

#include <thread>

#include "support/thread_fence.hpp"

namespace quarry::detail {
namespace {

// Long enough that a revocation costs less than the mutex did during the streak.
constexpr unsigned streak_for_bias = 256;

std::atomic<bool> was_ever_biased{false};

}  // namespace

void BiasedLock::interrupt_all_threads() noexcept {
  if (was_ever_biased) fence_all_threads();
}

void BiasedLock::lock() noexcept {
  mutex_.lock();
  const ThreadSlot* owner = owner_.load(std::memory_order_relaxed);
  if (owner == nullptr || owner == ThreadSlot::mine()) return;
  owner_.store(nullptr);
  streak_ = 0;
  // After this, either the owner's entry is visible here or the revocation is visible there.
  interrupt_all_threads();
  while (owner->inside.load(std::memory_order_acquire) == this) std::this_thread::yield();
}

void BiasedLock::lock_and_count_streak(ThreadSlot* slot) noexcept {
  lock();
  streak_ = slot == last_ ? streak_ + 1 : 0;
  last_ = slot;
  if (streak_ < streak_for_bias || !can_fence_all_threads() || slot == nullptr) return;
  was_ever_biased = true;
  owner_.store(slot, std::memory_order_release);
}

}  // namespace quarry::detail
