#include "process/exit_status.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "support/log.hpp"

namespace quarry::detail {
namespace {

std::atomic<pid_t> process_with_mistake{0};

void replace_success(int status, void* /*unused*/) {
  constexpr int bits_that_the_parent_sees = 0xFF;
  if ((status & bits_that_the_parent_sees) != 0 || process_with_mistake != getpid()) return;
  log(Level::error, "the exit status is 1, because the option check found a mistake");
  // In glibc, `exit` inside an exit handler goes on with the remaining handlers, flushes the
  // streams, and ends with the new status. `_exit` would skip both.
  std::exit(EXIT_FAILURE);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace

void fail_at_exit() noexcept {
  if (process_with_mistake.exchange(getpid()) != getpid()) on_exit(replace_success, nullptr);
}

}  // namespace quarry::detail
