#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "support/arithmetic.hpp"

namespace quarry::detail {

/// Every start and size in the pool is a multiple of this.
inline constexpr std::size_t granule = 256;

/// A run of addresses. The pool never reads or writes what is there.
struct Range {
  std::uintptr_t start = 0;
  std::size_t size = 0;

  [[nodiscard]] constexpr std::uintptr_t end() const noexcept { return start + size; }
  [[nodiscard]] constexpr bool empty() const noexcept { return size == 0; }

  /// What is left without the first `bytes`.
  [[nodiscard]] constexpr Range after(std::size_t bytes) const noexcept {
    return {start + bytes, size - bytes};
  }

  [[nodiscard]] constexpr bool contains(std::uintptr_t address) const noexcept {
    return address - start < size;
  }

  /// The part that is in `other` too.
  [[nodiscard]] constexpr Range overlap(Range other) const noexcept {
    const std::uintptr_t first = std::max(start, other.start);
    return {first, std::max(first, std::min(end(), other.end())) - first};
  }

  friend constexpr bool operator==(const Range&, const Range&) noexcept = default;
};

/// The first or the last granule of a block, without which it starts at an even one.
constexpr Range odd_granule_of(Range block) noexcept {
  return {block.start % (2 * granule) == 0 ? block.end() - granule : block.start, granule};
}

/// The addresses from `start` up to `end`.
constexpr Range between(std::uintptr_t start, std::uintptr_t end) noexcept {
  return {start, std::max(start, end) - start};
}

}  // namespace quarry::detail
