#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "support/rollback.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

/// Counts the bytes that an allocator holds from its device, and keeps them within its limit.
///
/// *Foreign* bytes are those that a framework's own allocator holds beside it. They count towards
/// the limit and the peak.
class alignas(thread_spacing) ReservedCounter {
 public:
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  [[nodiscard]] std::size_t foreign_bytes() const noexcept { return foreign_; }
  [[nodiscard]] std::size_t peak() const noexcept { return peak_; }

  [[nodiscard]] std::optional<std::size_t> limit() const noexcept {
    const std::size_t limit = limit_;
    return limit == unlimited ? std::nullopt : std::optional(limit);
  }

  void set_limit(std::optional<std::size_t> bytes) noexcept { limit_ = bytes.value_or(unlimited); }

  /// How many more bytes the limit allows.
  [[nodiscard]] std::size_t room() const noexcept { return room_beside(bytes_); }

  /// Reserves `bytes` and calls `take`, which gets them from the device. If that throws, or returns
  /// false or null, they are not counted, not even in the peak.
  template <class Take>
  auto obtain(std::size_t bytes, const Take& take) -> decltype(take()) {
    std::size_t before = bytes_;
    do {
      if (bytes > room_beside(before)) return {};
    } while (!bytes_.compare_exchange_weak(before, before + bytes));
    Rollback rollback([&] { bytes_ -= bytes; });
    const auto result = take();
    if (!result) return result;
    rollback.commit();
    raise_peak(before + bytes + foreign_);
    bytes_obtained += bytes;
    ++growths;
    return result;
  }

  void unreserve(std::size_t bytes) noexcept {
    bytes_ -= bytes;
    if (bytes != 0) ++releases;
  }

  void set_foreign_bytes(std::size_t bytes) noexcept {
    foreign_ = bytes;
    raise_peak(bytes_ + bytes);
  }

  void reset_peak() noexcept { peak_ = bytes_ + foreign_; }

  // Totals, for the statistics of frameworks.
  std::atomic<std::uint64_t> bytes_obtained{0};
  std::atomic<std::uint64_t> growths{0};
  std::atomic<std::uint64_t> releases{0};

 private:
  static constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] std::size_t room_beside(std::size_t own) const noexcept {
    const std::size_t limit = limit_;
    return limit - std::min(limit, own + foreign_);
  }

  void raise_peak(std::size_t total) noexcept {
    std::size_t peak = peak_;
    while (peak < total && !peak_.compare_exchange_weak(peak, total)) {
    }
  }

  std::atomic<std::size_t> bytes_{0};
  std::atomic<std::size_t> foreign_{0};
  std::atomic<std::size_t> peak_{0};
  std::atomic<std::size_t> limit_{unlimited};
};

}  // namespace quarry::detail
