#pragma once

#include <atomic>
#include <mutex>

namespace quarry::detail {

/// Keeps a `fork` from happening while another thread holds one of the library's locks. That thread
/// would not exist in the child, which would find the lock held for ever.
class ForkGate {
 public:
  /// Call these around holding a lock. They nest, and the outermost `enter` waits out a fork.
  static void enter() noexcept;
  static void leave() noexcept;

  /// Whether this thread is between the two.
  [[nodiscard]] static bool is_entered() noexcept;

  [[nodiscard]] static bool is_closed() noexcept { return closed.load(std::memory_order_relaxed); }

  /// Waits until no other thread holds a lock, and keeps them from taking one until `open`.
  static void close() noexcept;
  static void open(bool in_child) noexcept;

 private:
  [[gnu::visibility("hidden")]] static inline std::atomic<bool> closed{false};
};

/// A lock that a `fork` waits for.
template <class Lock>
class ForkSafe {
 public:
  void lock() noexcept {
    ForkGate::enter();
    lock_.lock();
  }

  [[nodiscard]] bool try_lock() noexcept {
    ForkGate::enter();
    if (lock_.try_lock()) return true;
    ForkGate::leave();
    return false;
  }

  void unlock() noexcept {
    lock_.unlock();
    ForkGate::leave();
  }

 private:
  Lock lock_;
};

/// The mutex for anything that a forked child may use.
using Mutex = ForkSafe<std::mutex>;

/// A recursive mutex that a `fork` does not wait for, but that `holds_a_lock` counts.
class RecursiveMutex {
 public:
  void lock();
  void unlock() noexcept;

  /// Whether this thread holds a mutex of this class.
  [[nodiscard]] static bool any_is_held() noexcept;

 private:
  std::recursive_mutex mutex_;
};

}  // namespace quarry::detail
