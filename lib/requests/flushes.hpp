#pragma once

#include <atomic>

#include "platform/epoch.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// Counts an allocator's flushes that are under way. A flush takes freed blocks off a list, waits
/// for their work with no lock held, and gives them to the strategy. Meanwhile they are nowhere to
/// be found, so a thread that is short of memory has to wait for it. Thread-safe.
class Flushes {
 public:
  /// Counts a flush until the end of the scope.
  [[nodiscard]] auto begin() noexcept {
    ++depth;
    ++under_way_;
    return AtScopeEnd([this] {
      --depth;
      if (--under_way_ != 0) return;
      ++pauses_;
      pauses_.notify_all();
    });
  }

  /// Waits for a moment at which no flush is under way. Returns whether it had to.
  bool wait() noexcept {
    // A thread cannot wait for its own flush, nor a forked child for its parent's threads.
    if (depth != 0 || fork_count != made_after_forks_) return false;
    const unsigned pauses = pauses_;
    if (under_way_ == 0) return false;
    pauses_.wait(pauses);
    return true;
  }

 private:
  static inline thread_local unsigned depth = 0;

  const unsigned made_after_forks_ = fork_count;
  std::atomic<unsigned> under_way_{0};
  std::atomic<unsigned> pauses_{0};  // How often `under_way_` has fallen to 0.
};

}  // namespace quarry::detail
