#pragma once

// The factories with their element type erased, so that callers need no CUDA compiler.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <quarry/detail/export.hpp>
#include <quarry/detail/region.hpp>
#include <quarry/element.hpp>

namespace quarry::detail {

enum class NumberKind : std::uint8_t { signed_integer, unsigned_integer, ieee, bfloat };

/// A factory's two parameters, such as its bounds, and their type.
struct Operands {
  template <Number T>
  Operands(T first_value, T second_value) noexcept : bytes(sizeof(T)) {
    if constexpr (std::is_integral_v<T>) {
      kind = std::is_signed_v<T> ? NumberKind::signed_integer : NumberKind::unsigned_integer;
      first = static_cast<std::uint64_t>(+first_value);
      second = static_cast<std::uint64_t>(+second_value);
    } else {
      kind = std::is_same_v<T, __nv_bfloat16> ? NumberKind::bfloat : NumberKind::ieee;
      std::memcpy(&first, &first_value, sizeof(T));
      std::memcpy(&second, &second_value, sizeof(T));
    }
  }

  std::uint64_t first = 0;  ///< An integer extended to 64 bits, or the bits of a `Real`.
  std::uint64_t second = 0;
  std::size_t bytes;
  NumberKind kind{};
};

// Each check throws `InvalidArgument`. It is separate from its factory so that it can come before
// anything is allocated and before a seed is drawn.
QUARRY_API void check_progression(const Operands& first_and_step);
QUARRY_API void check_bounds(const Operands& min_and_max);
QUARRY_API void check_moments(const Operands& mean_and_stddev);

QUARRY_API void write_copies(const Region& target, const void* value, std::size_t value_bytes,
                             const Stream& stream);
QUARRY_API void write_ascending(const Region& target, const Operands& first_and_step,
                                const Stream& stream);
// These two count indices from `first`.
QUARRY_API void write_random(const Region& target, const Operands& min_and_max, std::uint64_t seed,
                             std::size_t first, const Stream& stream);
QUARRY_API void write_normal(const Region& target, const Operands& mean_and_stddev,
                             std::uint64_t seed, std::size_t first, const Stream& stream);

QUARRY_API void write_sorted_random(const Region& target, const Operands& min_and_max,
                                    std::uint64_t seed, const Stream& stream);

}  // namespace quarry::detail
