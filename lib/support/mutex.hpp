#pragma once

#include <pthread.h>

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
    note_holder(true);
  }

  [[nodiscard]] bool try_lock() noexcept {
    ForkGate::enter();
    const bool is_locked = lock_.try_lock();
    is_locked ? note_holder(true) : ForkGate::leave();
    return is_locked;
  }

  void unlock() noexcept {
    note_holder(false);
    lock_.unlock();
    ForkGate::leave();
  }

  /// Whether this thread holds it. It is for `assert`: other builds do not keep track.
  [[nodiscard]] bool is_held() const noexcept { return holder_ == pthread_self(); }

 private:
  void note_holder([[maybe_unused]] bool holds) noexcept {
#ifndef NDEBUG
    holder_.store(holds ? pthread_self() : 0, std::memory_order_relaxed);
#endif
  }

  Lock lock_;
  std::atomic<pthread_t> holder_{0};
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
