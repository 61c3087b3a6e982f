#pragma once

#include <atomic>

namespace quarry::detail {

/// A mutex that threads get in the order in which they asked. A thread that holds a `std::mutex`
/// nearly all the time, and takes it again at once, can keep the others out for as long as it
/// likes.
class FairMutex {
 public:
  void lock() noexcept {
    const unsigned ticket = next_ticket_++;
    for (unsigned served = served_; served != ticket; served = served_) served_.wait(served);
  }

  [[nodiscard]] bool try_lock() noexcept {
    unsigned ticket = served_;
    return next_ticket_.compare_exchange_strong(ticket, ticket + 1);
  }

  void unlock() noexcept {
    ++served_;
    served_.notify_all();
  }

 private:
  std::atomic<unsigned> next_ticket_{0};
  std::atomic<unsigned> served_{0};
};

}  // namespace quarry::detail
