#pragma once

#include <atomic>
#include <mutex>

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
  /// Holds the lock on the hot path. A thread holds one of these at a time.
  class Guard {
   public:
    explicit Guard(BiasedLock& lock) noexcept : lock_(lock), slot_(ThreadSlot::mine()) {
      if (slot_ != nullptr) [[likely]] {
        slot_->inside.store(&lock, std::memory_order_relaxed);
        std::atomic_signal_fence(std::memory_order_seq_cst);
        if (lock.owner_.load(std::memory_order_acquire) == slot_ && !ForkGate::is_closed())
            [[likely]] {
          return;
        }
        slot_->inside.store(nullptr, std::memory_order_release);
      }
      lock.lock_and_count_streak(slot_);
      slot_ = nullptr;
    }

    ~Guard() {
      if (slot_ != nullptr) [[likely]] {
        slot_->inside.store(nullptr, std::memory_order_release);
      } else {
        lock_.unlock();
      }
    }

    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;

   private:
    BiasedLock& lock_;
    ThreadSlot* slot_;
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
