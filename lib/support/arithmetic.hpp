#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace quarry::detail {

inline constexpr std::size_t kib = std::size_t{1} << 10U;
inline constexpr std::size_t mib = std::size_t{1} << 20U;
inline constexpr std::size_t gib = std::size_t{1} << 30U;

/// `value` rounded up to a multiple of `step`, a power of two.
constexpr std::size_t round_up(std::size_t value, std::size_t step) noexcept {
  return (value + step - 1) & ~(step - 1);
}

/// `value` minus `over`, or 0 if that is larger.
constexpr std::size_t excess_of(std::size_t value, std::size_t over) noexcept {
  return value > over ? value - over : 0;
}

/// Sets `peak` to `value` if that is larger.
template <class T>
void raise_to(std::atomic<T>& peak, T value) noexcept {
  for (T known = peak; known < value && !peak.compare_exchange_weak(known, value);) {
  }
}

/// std::has_single_bit, without the library call that g++ makes of it on baseline x86-64.
constexpr bool is_power_of_two(std::size_t value) noexcept {
  return (value ^ (value - 1)) > value - 1;
}

/// Spreads nearby values far apart in its high bits.
constexpr std::uint64_t hash(std::uint64_t value) noexcept { return value * 0x9E3779B97F4A7C15U; }

}  // namespace quarry::detail
