// Apart from mutex.cpp, which the tests compile for themselves: that copy of this function would
// see the tests' locks, and not the library's.

#include <quarry/diagnostics.hpp>

#include "support/mutex.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

bool holds_a_lock() noexcept {
  const ThreadSlot* slot = ThreadSlot::mine_if_claimed();
  const bool holds_by_bias = slot != nullptr && slot->inside != nullptr;
  return holds_by_bias || ForkGate::is_entered() || RecursiveMutex::any_is_held();
}

}  // namespace quarry::detail
