#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace release {

/// The 64-bit FNV-1a hash of every element that is added.
struct Digest {
  template <class T>
  void add(const std::vector<T>& elements) {
    const auto* bytes = reinterpret_cast<const unsigned char*>(elements.data());
    for (std::size_t i = 0; i < elements.size() * sizeof(T); ++i) {
      value = (value ^ bytes[i]) * 0x100000001B3U;
    }
  }
  std::uint64_t value = 0xCBF29CE484222325U;
};

/// Calls `visit` with a zero of each type of real.
template <class Visit>
void for_each_real(const Visit& visit) {
  visit(float{}), visit(double{}), visit(__half{}), visit(__nv_bfloat16{});
}

/// The same for each type of number.
template <class Visit>
void for_each_number(const Visit& visit) {
  visit(std::int8_t{}), visit(std::int16_t{}), visit(std::int32_t{}), visit(std::int64_t{});
  visit(std::uint8_t{}), visit(std::uint16_t{}), visit(std::uint32_t{}), visit(std::uint64_t{});
  for_each_real(visit);
}

/// A function for `generate` and `generate_on_host`, whose values every type holds exactly.
template <class T>
struct Ramp {
  __host__ __device__ T operator()(std::size_t i) const {
    return static_cast<T>(static_cast<float>(i % 101));
  }
};

/// Of the first 5003 values of `Ramp`, for each type of number.
inline constexpr std::uint64_t ramp_digest = 0x05E7813B3897A372U;

}  // namespace release
