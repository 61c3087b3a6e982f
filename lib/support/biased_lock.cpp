#include "support/biased_lock.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

namespace quarry::detail {
namespace {

// Long enough that a revocation costs less than the mutex did during the streak.
constexpr unsigned streak_for_bias = 256;

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

// Registering takes microseconds before a process has threads, and up to 20 ms afterwards.
const bool can_revoke = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);

std::atomic<bool> was_ever_biased{false};

}  // namespace

void BiasedLock::interrupt_all_threads() noexcept {
  if (!was_ever_biased || membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // Going on could hand one block to two threads.
  std::perror(
      "quarry: stopping, because membarrier(2) worked at start-up and now fails; "
      "a seccomp filter must allow it");
  std::abort();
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
  if (streak_ < streak_for_bias || !can_revoke || slot == nullptr) return;
  was_ever_biased = true;
  owner_.store(slot, std::memory_order_release);
}

}  // namespace quarry::detail
