#include "requests/recovery.hpp"

#include <algorithm>
#include <utility>

#include "platform/sharing_hooks.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// A handler that this thread is in. It is not asked again about its own requests.
class RunningHandler {
 public:
  explicit RunningHandler(const Recovery& recovery) noexcept
      : recovery_(&recovery), outer_(std::exchange(innermost, this)) {}
  ~RunningHandler() { innermost = outer_; }

  RunningHandler(const RunningHandler&) = delete;
  RunningHandler& operator=(const RunningHandler&) = delete;

  [[nodiscard]] static bool exists_for(const Recovery& recovery) noexcept {
    for (const RunningHandler* each = innermost; each != nullptr; each = each->outer_) {
      if (each->recovery_ == &recovery) return true;
    }
    return false;
  }

 private:
  static inline thread_local const RunningHandler* innermost = nullptr;
  const Recovery* recovery_;
  const RunningHandler* outer_;
};

}  // namespace

void Recovery::set_handler(Allocator::OutOfMemoryHandler handler) {
  const std::scoped_lock lock(mutex_);
  handler_.swap(handler);
}

void* Recovery::retry(std::size_t bytes, std::size_t requested, const std::function<void*()>& ask,
                      Refuser refuser) {
  while (!request_is_optional) {
    if (void* pointer = retry_after_trimming(bytes, ask, refuser)) return pointer;
    if (reserved_.away.spill_limit != 0 && refuser == Refuser::strategy) {
      const ZoneScope spilled({.region = current_zone().region, .is_spilled = true});
      if (void* pointer = ask()) return pointer;
      if (reserved_.away.spilled != 0) strategy_.allocator().trim();  // Some may be idle.
      if (void* pointer = ask()) return pointer;
    }
    if (!ask_handler(requested)) return nullptr;
    if (void* pointer = ask()) return pointer;
  }
  return nullptr;
}

void* Recovery::retry_after_trimming(std::size_t bytes, const std::function<void*()>& ask,
                                     Refuser refuser) {
  // Waiting, or emptying the caches, for a request that can never fit would only slow the program.
  const auto could_fit = [&] {
    const std::size_t live = live_.stats().live_bytes;
    const std::size_t needed = excess_of(live, reserved_.away.total()) + bytes;
    return needed <= reserved_.limit().value_or(needed) &&
           bytes <= strategy_.memory_device().memory().total_bytes;
  };
  const bool had_sent = collect_sent_tensors();
  // What a budget holds back counts as live, both in the budget and in its parent.
  const bool had_in_budgets = flush_budgets();
  if (!strategy_.is_budget() && !could_fit()) return nullptr;
  if (take_back_freed_blocks() || had_sent || had_in_budgets) {
    if (void* pointer = ask()) return pointer;
  }
  if (!could_fit()) return nullptr;
  Allocator& allocator = strategy_.allocator();
  log(Level::info, allocator.spec(), " is out of memory for ", bytes,
      " bytes, and empties the caches");
  ++retries;
  // Giving back and mapping again what cannot help would take longer than any other request.
  const bool is_at_limit = bytes > reserved_.room() && reserved_.foreign_bytes() == 0;
  BuiltinAllocator* builtin = refuser == Refuser::strategy ? strategy_.builtin() : nullptr;
  if (!is_at_limit || builtin == nullptr || builtin->gains_from_a_trim(bytes)) allocator.trim();
  if (reserved_.foreign_bytes() != 0) trim_foreign_allocator(strategy_.device());
  if (void* pointer = ask()) return pointer;
  if (bytes > reserved_.room() || strategy_.is_budget()) return nullptr;
  trim_other_allocators();
  trim_foreign_allocator(strategy_.memory_device());
  return ask();
}

bool Recovery::take_back_freed_blocks() {
  if (request_is_optional) return false;
  AllocatorCore& core = AllocatorCore::of(strategy_.allocator());
  recall_from_other_processes();
  const bool had_held = core.deferred_frees.collect(DeferredFrees::Waits::always);
  // A graph's output may have been the last user of its pool's segment.
  if (had_held) core.deferred_frees.collect(DeferredFrees::Waits::always);
  const bool had_others = core.flush();
  return strategy_.flushes.wait() || had_held || had_others;
}

bool Recovery::flush_budgets() {
  const AllocatorCore& core = AllocatorCore::of(strategy_.allocator());
  if (core.budgets == 0) return false;
  bool found = false;
  for (const auto& other : all_allocators()) {
    AllocatorCore& each = AllocatorCore::of(*other);
    if (each.is_budget_of(core)) found = each.flush() || found;
  }
  return found;
}

void Recovery::trim_other_allocators() const {
  for (const auto& other : all_allocators()) {
    const StrategyCalls& calls = AllocatorCore::of(*other).strategy;
    if (&calls == &strategy_ || calls.memory_device() != strategy_.memory_device()) continue;
    if (calls.can_trim()) attempt("trim another allocator", [&] { other->trim(); });
  }
}

bool Recovery::ask_handler(std::size_t requested) {
  if (request_is_optional || request_has_fallback || RunningHandler::exists_for(*this))
    return false;
  std::unique_lock lock(mutex_);
  const Allocator::OutOfMemoryHandler handler = handler_;
  lock.unlock();
  const RunningHandler running(*this);
  return handler && handler(requested);
}

}  // namespace quarry::detail
