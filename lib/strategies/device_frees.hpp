#pragma once

#include <atomic>
#include <cassert>
#include <mutex>

#include "support/mutex.hpp"

namespace quarry::detail {

/// Unlocks a mutex until the end of the scope, for a wait.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<Mutex>& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }

  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  std::unique_lock<Mutex>& lock_;
};

/// Runs a strategy's calls of `cudaFree` or `cuMemFreeHost`, which wait for the device, with the
/// strategy's mutex unlocked.
///
/// Meanwhile that memory is neither in the cache nor back on the device. A thread that trims to
/// make room must not miss it, so `run` returns only after every earlier `run` has.
class DeviceFrees {
 public:
  /// `free` gives back memory that the caller took out of its cache under `lock`.
  template <class Free>
  void run(std::unique_lock<Mutex>& lock, const Free& free) noexcept {
    assert(lock.owns_lock());
    const unsigned turn = started_++;
    const Unlocked unlocked(lock);
    free();
    for (unsigned ended = ended_; ended != turn; ended = ended_) ended_.wait(ended);
    ++ended_;
    ended_.notify_all();
  }

 private:
  unsigned started_ = 0;  // Guarded by the strategy's mutex.
  std::atomic<unsigned> ended_{0};
};

}  // namespace quarry::detail
