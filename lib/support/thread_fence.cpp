#include "support/thread_fence.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace quarry::detail {
namespace {

bool membarrier(int command) noexcept { return syscall(SYS_membarrier, command, 0, 0) == 0; }

// Registering takes microseconds before a process has threads, and up to 20 ms afterwards.
const bool is_registered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);

}  // namespace

bool can_fence_all_threads() noexcept { return is_registered; }

void fence_all_threads() noexcept {
  if (!is_registered || membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // Under gVisor a forked child does not inherit the registration.
  if (membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) &&
      membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
    return;
  }
  // Going on could hand one block to two threads.
  std::perror(
      "quarry: stopping, because membarrier(2) worked at start-up and now fails; "
      "a seccomp filter must allow it");
  std::abort();
}

}  // namespace quarry::detail
