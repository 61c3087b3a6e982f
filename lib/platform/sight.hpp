#pragma once

// What Quarry knows when libquarry-preload shows it the program's captures, resets and streams.
// Without that, a capture or a reset can begin at any moment, and only the driver can tell.

#include <atomic>
#include <cstdint>

#include "platform/preload_link.hpp"

struct CUstream_st;

namespace quarry::detail {

class Sight {
 public:
  /// Says that the runtime's lookups return hooks. They count if they reach this copy of Quarry.
  static void note_hooked_runtime() noexcept;

  /// Whether the hooks are in place. They may still miss some calls.
  [[nodiscard]] static bool has_hooks() noexcept { return (state() & no_hooks) == 0; }

  /// Whether every capture, reset and end of a stream is seen.
  [[nodiscard]] static bool is_complete() noexcept { return has_hooks() && !may_miss_calls(); }

  /// Whether no stream of the process is being captured, for certain.
  [[nodiscard]] static bool sees_no_capture() noexcept { return is_calm_since(mark()); }

  /// A value that `is_calm_since` takes.
  [[nodiscard]] static std::uint64_t mark() noexcept { return state() / one_ending * one_ending; }

  static constexpr std::uint64_t no_mark = ~std::uint64_t{0};

  /// Whether, for certain, no capture is open and no epoch has ended since `mark` was called.
  [[nodiscard]] static bool is_calm_since(std::uint64_t mark) noexcept {
    return state() == mark && !may_miss_calls();
  }

  /// Call it before the driver hears of a capture. It waits until `WithoutCaptures` has ended.
  static void note_capture() noexcept;
  static void note_end_of_capture() noexcept { word -= one_capture; }

  /// Counts the calls of `note_capture`, each after its capture has come to count as open.
  static inline std::atomic<std::uint64_t> captures_begun{0};

  /// Call it after a reset or a fork.
  static void note_end_of_epoch() noexcept { word += one_ending; }

  /// Null, or what to call before Quarry destroys a stream, which no hook sees. The program may
  /// have given its handle to `cudaMallocAsync`.
  static inline void (*before_own_stream_ends)(CUstream_st* handle) noexcept = nullptr;

  /// The hooked calls of this library, if they are linked in.
  static inline const ServedCalls* own_calls = nullptr;

 private:
  friend class WithoutCaptures;

  // One word holds all three, so that the fast path reads it once.
  static constexpr std::uint64_t no_hooks = 1;
  static constexpr std::uint64_t one_capture = 2;
  static constexpr std::uint64_t one_ending = std::uint64_t{1} << 32U;

  static std::uint64_t state() noexcept { return word.load(); }
  static bool may_miss_calls() noexcept {
    return quarry_preload_link.may_miss_calls.load(std::memory_order_relaxed);
  }

  [[gnu::visibility("hidden")]] alignas(128) static inline std::atomic<std::uint64_t> word{
      no_hooks};
  [[gnu::visibility("hidden")]] alignas(128) static inline std::atomic<unsigned> guards{0};
};

/// If it converts to true, no capture is open, and none begins until the end of the scope. Only
/// then may a call concern a whole context: that ruins every capture, in any mode and thread.
class WithoutCaptures {
 public:
  WithoutCaptures() noexcept : is_counted_(Sight::has_hooks()) {
    if (is_counted_) ++Sight::guards;
    holds_ = is_counted_ && Sight::sees_no_capture();
  }

  ~WithoutCaptures() {
    if (is_counted_) --Sight::guards;
  }

  WithoutCaptures(const WithoutCaptures&) = delete;
  WithoutCaptures& operator=(const WithoutCaptures&) = delete;

  explicit operator bool() const noexcept { return holds_; }

 private:
  bool is_counted_;
  bool holds_;
};

/// While it is set, this thread's calls are Quarry's own, and the hooks serve no allocation.
[[gnu::tls_model("initial-exec")]] inline thread_local bool makes_own_calls = false;

}  // namespace quarry::detail
