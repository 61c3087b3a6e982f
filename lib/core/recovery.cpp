#include "core/recovery.hpp"

#include "core/allocator_core.hpp"
#include "core/registry.hpp"
#include "support/log.hpp"

namespace quarry::detail {

void Recovery::set_handler(Allocator::OutOfMemoryHandler handler) {
  const std::scoped_lock lock(mutex_);
  handler_.swap(handler);
}

void* Recovery::allocate(std::size_t bytes, std::size_t requested, StreamRef stream) {
  if (bytes > largest_request) return nullptr;
  Allocator& allocator = strategy_.allocator();
  do {
    if (void* pointer = strategy_.allocate(bytes, stream)) return pointer;
    // Emptying the caches for a request that can never fit would only slow the program down.
    const std::size_t needed = live_.stats().live_bytes + bytes;
    if (needed > budget_.limit().value_or(needed) ||
        bytes > strategy_.memory_device().memory().total_bytes) {
      continue;
    }
    log(Level::info, allocator.spec(), " is out of memory for ", requested,
        " bytes, and empties the caches");
    allocator.trim();
    if (void* pointer = strategy_.allocate(bytes, stream)) return pointer;
    if (!budget_.has_room_for(bytes)) continue;
    trim_other_allocators();
    if (void* pointer = strategy_.allocate(bytes, stream)) return pointer;
  } while (ask_handler(requested));
  return nullptr;
}

void Recovery::trim_other_allocators() const {
  for (const auto& other : all_allocators()) {
    const StrategyCalls& calls = AllocatorCore::of(*other).strategy;
    if (&calls == &strategy_ || calls.memory_device() != strategy_.memory_device()) continue;
    if (calls.can_trim()) attempt("trim another allocator", [&] { other->trim(); });
  }
}

bool Recovery::ask_handler(std::size_t requested) {
  std::unique_lock lock(mutex_);
  const Allocator::OutOfMemoryHandler handler = handler_;
  lock.unlock();
  return handler && handler(requested);
}

}  // namespace quarry::detail
