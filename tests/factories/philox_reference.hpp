#pragma once

// cuRAND's own Philox, compiled for the host, is the reference for Quarry's.
#include <cuda_runtime.h>
#undef QUALIFIERS
#define QUALIFIERS static inline
#include <curand_philox4x32_x.h>
#undef QUALIFIERS

#include <array>
#include <cstdint>

namespace quarry::test {

/// The `index`th 32-bit word of the sequence of `seed`.
inline std::uint32_t philox_word(std::uint64_t seed, std::uint64_t index) {
  const auto low = [](std::uint64_t value) { return static_cast<unsigned>(value); };
  const uint4 block = curand_Philox4x32_10({low(index / 4), low(index / 4 >> 32U), 0, 0},
                                           {low(seed), low(seed >> 32U)});
  return std::array{block.x, block.y, block.z, block.w}[index % 4];
}

}  // namespace quarry::test
