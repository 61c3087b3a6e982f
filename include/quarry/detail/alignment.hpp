#pragma once

#include <cstddef>

#include <quarry/device.hpp>

namespace quarry::detail {

/// What the start of a texture needs, and what `cudaMalloc` gives.
inline constexpr std::size_t texture_alignment = 512;

/// `alignment`, raised on a GPU to `texture_alignment`. One that is no power of two is left as it
/// is, for the allocator to refuse.
constexpr std::size_t alignment_like_cuda_malloc(Device device, std::size_t alignment) noexcept {
  const bool is_lower = alignment != 0 && texture_alignment % alignment == 0;
  return is_lower && !device.is_host() ? texture_alignment : alignment;
}

}  // namespace quarry::detail
