#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "support/arithmetic.hpp"
#include "support/rollback.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

class ReservedCounter;

/// A second limit on one allocator, which holds only for the request that this thread is making.
/// Separate bytes come on top of it.
struct RequestLimit {
  const ReservedCounter* counter = nullptr;
  std::size_t bytes = 0;
};

[[gnu::tls_model("initial-exec")]] inline thread_local RequestLimit request_limit;

/// What this thread's requests have taken from any device so far.
[[gnu::tls_model("initial-exec")]] inline thread_local std::uint64_t bytes_obtained_by_thread = 0;

/// The bytes of a pool's chunks that are not on its device, and so are not reserved.
struct AwayBytes {
  [[nodiscard]] std::size_t on_host() const noexcept { return spilled + offloaded; }
  [[nodiscard]] std::size_t total() const noexcept { return asleep + on_host(); }

  std::atomic<std::size_t> asleep{0};
  std::atomic<std::size_t> spilled{0};
  std::atomic<std::size_t> offloaded{0};
  std::atomic<std::size_t> in_segments{0};  ///< The part of them all that a framework counts too.
  std::atomic<std::size_t> peak_on_host{0};
  std::size_t spill_limit = 0;
};

/// Counts the bytes that an allocator holds from its device, and keeps them within its limit.
///
/// *Foreign* bytes are those that its strategy does not hold: a framework's own allocator's, and
/// the *separate* ones of shareable blocks and `DriverBlocks`. They count towards the limit and the
/// peak.
class alignas(thread_spacing) ReservedCounter {
 public:
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t foreign_bytes() const noexcept { return framework_bytes() + separate_; }
  [[nodiscard]] std::size_t separate_bytes() const noexcept { return separate_; }
  [[nodiscard]] std::size_t peak() const noexcept { return peak_; }

  [[nodiscard]] std::optional<std::size_t> limit() const noexcept {
    const std::size_t limit = limit_for_this_thread();
    return limit == unlimited ? std::nullopt : std::optional(limit);
  }

  void set_limit(std::optional<std::size_t> bytes) noexcept { limit_ = bytes.value_or(unlimited); }

  /// How many more bytes the limit allows.
  [[nodiscard]] std::size_t room() const noexcept { return room_beside(bytes_ + separate_); }

  /// Reserves `bytes` and calls `take`, which gets them from the device. If that throws, or returns
  /// false or null, they are not counted, not even in the peak.
  template <class Take>
  auto obtain(std::size_t bytes, const Take& take) -> decltype(take()) {
    return obtain_in(bytes_, separate_, bytes, take);
  }

  void unreserve(std::size_t bytes) noexcept { unreserve_in(bytes_, bytes); }

  // The same two for separate bytes.
  template <class Take>
  auto obtain_separate(std::size_t bytes, const Take& take) -> decltype(take()) {
    return obtain_in(separate_, bytes_, bytes, take);
  }

  void unreserve_separate(std::size_t bytes) noexcept { unreserve_in(separate_, bytes); }

  void set_foreign_bytes(std::size_t bytes) noexcept {
    framework_ = bytes;
    raise_to(peak_, bytes_ + foreign_bytes());
  }

  void reset_peak() noexcept {
    peak_ = bytes_ + foreign_bytes();
    away.peak_on_host = away.on_host();
  }

  AwayBytes away;

  // Totals, for the statistics of frameworks.
  std::atomic<std::uint64_t> bytes_obtained{0};
  std::atomic<std::uint64_t> growths{0};
  std::atomic<std::uint64_t> releases{0};

 private:
  static constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] std::size_t framework_bytes() const noexcept {
    const std::size_t held = framework_;
    return excess_of(held, away.in_segments.load());
  }

  [[nodiscard]] std::size_t limit_for_this_thread() const noexcept {
    if (request_limit.counter != this) return limit_;
    return std::min(limit_.load(), request_limit.bytes + separate_);
  }

  [[nodiscard]] std::size_t room_beside(std::size_t own) const noexcept {
    const std::size_t limit = limit_for_this_thread();
    return excess_of(limit, own + framework_bytes());
  }

  template <class Take>
  auto obtain_in(std::atomic<std::size_t>& count, const std::atomic<std::size_t>& other,
                 std::size_t bytes, const Take& take) -> decltype(take()) {
    std::size_t before = count;
    do {
      if (bytes > room_beside(before + other)) return {};
    } while (!count.compare_exchange_weak(before, before + bytes));
    Rollback rollback([&] { count -= bytes; });
    const std::size_t total = before + bytes + other + framework_bytes();
    if (bytes != 0 && total > limit_) return {};  // The other count has risen meanwhile.
    const auto result = take();
    if (!result) return result;
    rollback.commit();
    raise_to(peak_, total);
    bytes_obtained += bytes;
    bytes_obtained_by_thread += bytes;
    ++growths;
    return result;
  }

  void unreserve_in(std::atomic<std::size_t>& count, std::size_t bytes) noexcept {
    count -= bytes;
    if (bytes != 0) ++releases;
  }

  std::atomic<std::size_t> bytes_{0};
  std::atomic<std::size_t> framework_{0};
  std::atomic<std::size_t> separate_{0};
  std::atomic<std::size_t> peak_{0};
  std::atomic<std::size_t> limit_{unlimited};
};

}  // namespace quarry::detail
