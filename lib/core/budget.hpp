#pragma once

#include <atomic>
#include <cstddef>
#include <limits>
#include <optional>

#include "support/rollback.hpp"
#include "support/thread_slot.hpp"

namespace quarry::detail {

/// Counts the bytes that an allocator holds from its device, and keeps them within its limit.
class alignas(thread_spacing) Budget {
 public:
  [[nodiscard]] std::size_t reserved() const noexcept { return reserved_; }
  [[nodiscard]] std::size_t peak() const noexcept { return peak_; }

  [[nodiscard]] std::optional<std::size_t> limit() const noexcept {
    const std::size_t limit = limit_;
    return limit == unlimited ? std::nullopt : std::optional(limit);
  }

  void set_limit(std::optional<std::size_t> bytes) noexcept { limit_ = bytes.value_or(unlimited); }

  [[nodiscard]] bool has_room_for(std::size_t bytes) const noexcept {
    return fits(reserved_, bytes);
  }

  /// Reserves `bytes` and calls `take`, which gets them from the device. If that throws, or returns
  /// false or null, they are not counted, not even in the peak.
  template <class Take>
  auto obtain(std::size_t bytes, const Take& take) -> decltype(take()) {
    std::size_t before = reserved_;
    do {
      if (!fits(before, bytes)) return {};
    } while (!reserved_.compare_exchange_weak(before, before + bytes));

    Rollback rollback([&] { unreserve(bytes); });
    const auto result = take();
    if (!result) return result;
    rollback.commit();
    std::size_t peak = peak_;
    while (peak < before + bytes && !peak_.compare_exchange_weak(peak, before + bytes)) {
    }
    return result;
  }

  void unreserve(std::size_t bytes) noexcept { reserved_ -= bytes; }

 private:
  static constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] bool fits(std::size_t reserved, std::size_t bytes) const noexcept {
    const std::size_t limit = limit_;
    return bytes <= limit && reserved <= limit - bytes;
  }

  std::atomic<std::size_t> reserved_{0};
  std::atomic<std::size_t> peak_{0};
  std::atomic<std::size_t> limit_{unlimited};
};

}  // namespace quarry::detail
