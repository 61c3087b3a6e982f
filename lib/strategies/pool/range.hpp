#pragma once

#include <cstddef>
#include <cstdint>

namespace quarry::detail {

/// Every start and size in the pool is a multiple of this.
inline constexpr std::size_t granule = 256;

/// `value` rounded up to a multiple of `step`, a power of two.
constexpr std::size_t round_up(std::size_t value, std::size_t step) noexcept {
  return (value + step - 1) & ~(step - 1);
}

/// std::has_single_bit, without the library call that g++ makes of it on baseline x86-64.
constexpr bool is_power_of_two(std::size_t value) noexcept {
  return (value ^ (value - 1)) > value - 1;
}

/// A run of addresses. The pool never reads or writes what is there.
struct Range {
  std::uintptr_t start = 0;
  std::size_t size = 0;

  [[nodiscard]] constexpr std::uintptr_t end() const noexcept { return start + size; }
  [[nodiscard]] constexpr bool empty() const noexcept { return size == 0; }

  [[nodiscard]] constexpr bool contains(std::uintptr_t address) const noexcept {
    return address - start < size;
  }

  friend constexpr bool operator==(const Range&, const Range&) noexcept = default;
};

}  // namespace quarry::detail
