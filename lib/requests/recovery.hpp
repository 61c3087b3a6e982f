#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "accounting/live_counter.hpp"
#include "requests/strategy_calls.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// More than any machine has addresses for. Below it, no rounding can overflow.
inline constexpr std::size_t largest_request = std::size_t{1} << 47U;

/// Set while this thread asks for memory that it can do without. Nothing is then given up for it,
/// and a refusal is not traced.
[[gnu::tls_model("initial-exec")]] inline thread_local bool request_is_optional = false;

/// Set while this thread asks for memory that it will look for elsewhere if it is refused. The
/// user's handler is then not asked, and the refusal is not traced.
inline thread_local bool request_has_fallback = false;

/// Finds memory when a strategy has none: in the freed blocks that the core holds back, in the
/// strategy's cache, in the caches of the device's other allocators, on the host if it may spill,
/// and at last through the user's handler. Thread-safe.
class Recovery {
 public:
  Recovery(StrategyCalls& strategy, const ReservedCounter& reserved, const LiveCounter& live)
      : strategy_(strategy), reserved_(reserved), live_(live) {}

  void set_handler(Allocator::OutOfMemoryHandler handler);

  /// Who has refused. Shareable blocks and `DriverBlocks` do not come from the strategy.
  enum class Refuser : bool { strategy, core };

  /// Calls `ask`, which has just failed to get `bytes` more from the strategy, after each of those
  /// steps. Null if it never succeeds. `requested` is the size that the user named.
  [[nodiscard]] void* retry(std::size_t bytes, std::size_t requested,
                            const std::function<void*()>& ask, Refuser refuser = Refuser::strategy);

  /// The first of those steps. True if it found any. It waits for their work.
  bool take_back_freed_blocks();

  /// Has the budgets over this allocator return what they hold back. True if any had something.
  bool flush_budgets();

  /// The last of those steps. True if the user's handler wants the request tried again.
  [[nodiscard]] bool ask_handler(std::size_t requested);

  std::atomic<std::uint64_t> retries{0};  ///< How often it has emptied the caches.

 private:
  void* retry_after_trimming(std::size_t bytes, const std::function<void*()>& ask, Refuser refuser);
  void trim_other_allocators() const;

  StrategyCalls& strategy_;
  const ReservedCounter& reserved_;
  const LiveCounter& live_;
  Mutex mutex_;
  Allocator::OutOfMemoryHandler handler_;
};

}  // namespace quarry::detail
