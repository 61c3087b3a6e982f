#pragma once

#include <atomic>
#include <mutex>
#include <utility>

#include "support/mutex.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

/// A mutex for data that one thread uses nearly all the time.
///
/// A thread that takes it many times in a row becomes its owner, and then enters and leaves
/// with a plain store each, in place of a mutex's 23 ns. The memory fence that this leaves out is
/// paid for by whoever comes next: it revokes the bias and interrupts every running thread with
/// membarrier(2), which takes a few microseconds.
class BiasedLock {
 public:
  /// Holds the lock if the thread is its owner, and otherwise converts to false. It calls no
  /// function. A thread holds one of these, or one `Guard`, at a time.
  class OwnerGuard {
   public:
    explicit OwnerGuard(BiasedLock& lock) noexcept : slot_(ThreadSlot::mine_if_claimed()) {
      if (slot_ == nullptr) [[unlikely]] {
        return;
      }
      slot_->inside.store(&lock, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      if (lock.owner_.load(std::memory_order_acquire) != slot_ || ForkGate::is_closed())
          [[unlikely]] {
        std::exchange(slot_, nullptr)->inside.store(nullptr, std::memory_order_release);
      }
    }

    ~OwnerGuard() {
      if (slot_ != nullptr) slot_->inside.store(nullptr, std::memory_order_release);
    }

    OwnerGuard(const OwnerGuard&) = delete;
    OwnerGuard& operator=(const OwnerGuard&) = delete;

    explicit operator bool() const noexcept { return slot_ != nullptr; }

   private:
    ThreadSlot* slot_;
  };

  /// Holds the lock in any thread, and makes one that keeps coming its owner.
  class Guard {
   public:
    explicit Guard(BiasedLock& lock) noexcept : lock_(lock), as_owner_(lock) {
      if (!as_owner_) [[unlikely]] {
        lock.lock_and_count_streak(ThreadSlot::mine());
      }
    }

    ~Guard() {
      if (!as_owner_) [[unlikely]] {
        lock_.unlock();
      }
    }

    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

    explicit operator bool() const noexcept { return true; }

   private:
    BiasedLock& lock_;
    OwnerGuard as_owner_;
  };

  /// Takes the lock as an ordinary mutex. Several can be held this way.
  void lock() noexcept;
  void unlock() noexcept { mutex_.unlock(); }

  /// Has every running thread execute the memory fence that entering by bias leaves out.
  static void interrupt_all_threads() noexcept;

 private:
  void lock_and_count_streak(ThreadSlot* slot) noexcept;

  std::atomic<ThreadSlot*> owner_{nullptr};
  Mutex mutex_;
  ThreadSlot* last_ = nullptr;
  unsigned streak_ = 0;
};

}  // namespace quarry::detail
