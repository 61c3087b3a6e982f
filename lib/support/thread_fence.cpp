#include "support/thread_fence.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace quarry::detail {
namespace {

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

// Registering takes microseconds before a process has threads, and up to 20 ms afterwards.
const bool is_registered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);

std::atomic<bool> has_failed{false};

}  // namespace

bool can_fence_all_threads() noexcept { return is_registered && !has_failed; }

void fence_all_threads() noexcept {
  if (!is_registered || membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // Under gVisor a forked child does not inherit the registration.
  if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) &&
      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
    return;
  }
  // A seccomp filter forbids it now. No lock gets a new bias, and for those that have one, time
  // does the fence's job: a processor publishes its stores within microseconds, and at any
  // interrupt.
  has_failed = true;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

}  // namespace quarry::detail
