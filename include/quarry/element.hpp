#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <type_traits>

struct __half;
struct __nv_bfloat16;

namespace quarry {

/// A type that a buffer can be filled with and copied as.
template <class T>
concept Copyable = std::is_trivially_copyable_v<T>;

/// `float`, `double`, `__half` or `__nv_bfloat16`.
template <class T>
concept Real = std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_same_v<T, __half> ||
               std::is_same_v<T, __nv_bfloat16>;

/// A `Real`, or an integer of 8 to 64 bits.
template <class T>
concept Number = Real<T> || (std::is_integral_v<T> && !std::is_same_v<T, bool> && sizeof(T) <= 8);

}  // namespace quarry

#endif
