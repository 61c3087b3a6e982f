#pragma once

#include <cstddef>
#include <mutex>

#include "core/live_counter.hpp"
#include "core/strategy_calls.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// More than any machine has addresses for. Below it, no rounding can overflow.
inline constexpr std::size_t largest_request = std::size_t{1} << 47U;

/// Finds memory when a strategy has none: in its own cache, then in the caches of the device's
/// other allocators, and at last through the user's handler. Thread-safe.
class Recovery {
 public:
  Recovery(StrategyCalls& strategy, const Budget& budget, const LiveCounter& live)
      : strategy_(strategy), budget_(budget), live_(live) {}

  void set_handler(Allocator::OutOfMemoryHandler handler);

  /// A block of `bytes`, or null if all of that fails. `requested` is the size that the user named.
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t requested, StreamRef stream);

 private:
  void trim_other_allocators() const;
  bool ask_handler(std::size_t requested);

  StrategyCalls& strategy_;
  const Budget& budget_;
  const LiveCounter& live_;
  Mutex mutex_;
  Allocator::OutOfMemoryHandler handler_;
};

}  // namespace quarry::detail
