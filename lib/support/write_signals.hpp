#pragma once

#include <cerrno>
#include <csignal>
#include <ctime>

namespace quarry::detail {

/// Until the end of the scope, this thread's write to a pipe without a reader, or past `ulimit -f`,
/// fails with an error and does not kill the program.
class WriteSignalsIgnored {
 public:
  WriteSignalsIgnored() noexcept {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGPIPE);
    sigaddset(&signals_, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &signals_, &earlier_mask_);
    errno = 0;
  }

  ~WriteSignalsIgnored() {
    const int cause = errno;
    const timespec no_time{};
    if (cause == EPIPE || cause == EFBIG) sigtimedwait(&signals_, nullptr, &no_time);
    pthread_sigmask(SIG_SETMASK, &earlier_mask_, nullptr);
    errno = cause;
  }

  WriteSignalsIgnored(const WriteSignalsIgnored&) = delete;
  WriteSignalsIgnored& operator=(const WriteSignalsIgnored&) = delete;

 private:
  sigset_t signals_{};
  sigset_t earlier_mask_{};
};

}  // namespace quarry::detail
