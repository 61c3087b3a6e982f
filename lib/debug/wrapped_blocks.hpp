#pragma once

// A user's strategy may take its memory from another allocator, and so wrap it. One request of the
// program then passes through both. If both have the same debugging option, the wrapper traces the
// request and reports its leak, and the allocator below does not.

#include <atomic>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "support/mutex.hpp"

namespace quarry::detail {

struct DebugOptions;

/// Marks the time in which this thread runs a strategy's `do_allocate`.
class StrategyScope {
 public:
  explicit StrategyScope(const DebugOptions& options) noexcept
      : outer_(std::exchange(innermost, &options)) {}
  ~StrategyScope() { innermost = outer_; }

  StrategyScope(const StrategyScope&) = delete;
  StrategyScope& operator=(const StrategyScope&) = delete;

  /// The options of the wrapper that makes the present request, or null if the program makes it.
  [[nodiscard]] static const DebugOptions* current() noexcept { return innermost; }

 private:
  [[gnu::tls_model("initial-exec")]] static inline thread_local const DebugOptions* innermost =
      nullptr;
  const DebugOptions* outer_;
};

/// The live blocks that a wrapper took. It may free them at any time, as when it ends. Thread-safe.
class WrappedBlocks {
 public:
  void add(const void* pointer) {
    const std::scoped_lock lock(mutex_);
    was_used_.store(true, std::memory_order_relaxed);
    pointers_.insert(pointer);
  }

  /// Returns whether the block was one of them.
  bool remove(const void* pointer) noexcept {
    if (!was_used_.load(std::memory_order_relaxed)) return false;
    const std::scoped_lock lock(mutex_);
    return pointers_.erase(pointer) != 0;
  }

  [[nodiscard]] bool contains(const void* pointer) const noexcept {
    const std::scoped_lock lock(mutex_);
    return pointers_.contains(pointer);
  }

 private:
  std::atomic<bool> was_used_{false};
  mutable Mutex mutex_;
  std::unordered_set<const void*> pointers_;
};

}  // namespace quarry::detail
