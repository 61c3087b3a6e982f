#include "support/mutex.hpp"

#include <chrono>
#include <thread>

#include "support/biased_lock.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {
namespace {

/// Stands for all the threads that have no slot.
ThreadSlot shared_slot;

struct Entry {
  unsigned depth = 0;
  ThreadSlot* slot = nullptr;  ///< Where the outermost `enter` is counted.
};

[[gnu::tls_model("initial-exec")]] thread_local Entry entry;
thread_local unsigned recursive_depth = 0;

void pause() noexcept { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

}  // namespace

void ForkGate::enter() noexcept {
  if (entry.depth++ != 0) return;
  ThreadSlot* mine = ThreadSlot::mine();
  entry.slot = mine != nullptr ? mine : &shared_slot;
  // A thread that holds a lock by bias must go on, as `close` is waiting for it.
  while (++entry.slot->lock_holders, closed && entry.slot->inside == nullptr) {
    --entry.slot->lock_holders;
    while (closed) pause();
  }
}

void ForkGate::leave() noexcept {
  if (--entry.depth == 0) --entry.slot->lock_holders;
}

bool ForkGate::is_entered() noexcept { return entry.depth != 0; }

void ForkGate::close() noexcept {
  while (closed.exchange(true)) pause();
  BiasedLock::interrupt_all_threads();
  const auto wait_for = [](const ThreadSlot& slot) {
    const unsigned own = entry.depth != 0 && entry.slot == &slot ? 1 : 0;
    while (slot.inside != nullptr || slot.lock_holders > own) pause();
  };
  for (const ThreadSlot& slot : ThreadSlot::used()) wait_for(slot);
  wait_for(shared_slot);
  ++entry.depth;  // Lets this thread's other fork handlers take locks.
}

void ForkGate::open(bool in_child) noexcept {
  --entry.depth;
  if (in_child) {
    // Threads that were just finding the gate closed have left their marks.
    for (ThreadSlot& slot : ThreadSlot::used()) {
      slot.inside = nullptr;
      slot.lock_holders = 0;
    }
    shared_slot.lock_holders = 0;
    if (entry.depth != 0) entry.slot->lock_holders = 1;
  }
  closed = false;
}

void RecursiveMutex::lock() {
  mutex_.lock();
  ++recursive_depth;
}

void RecursiveMutex::unlock() noexcept {
  --recursive_depth;
  mutex_.unlock();
}

bool RecursiveMutex::any_is_held() noexcept { return recursive_depth != 0; }

}  // namespace quarry::detail
