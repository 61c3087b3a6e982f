#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include <quarry/detail/binding.hpp>

namespace quarry::detail {

/// The binding of `device`'s standard context, for C, PyTorch, CuPy or Numba to allocate from.
///
/// A framework turns peer access on with `cudaDeviceEnablePeerAccess`, which does nothing for a
/// pool's memory and which Quarry cannot see. So the allocators that serve frameworks are opened to
/// each other's GPUs here.
[[nodiscard]] QUARRY_API std::shared_ptr<const Binding> framework_binding(Device device);

/// The allocators that have served a framework and still exist, swapped out or not.
[[nodiscard]] std::vector<std::shared_ptr<Allocator>> framework_allocators();

/// Trims all of those.
QUARRY_API void trim_framework_allocators();

// A framework may have an allocator of its own beside Quarry's. These tie the two together, so that
// one limit and one set of statistics cover both.

/// Counts a foreign block that was allocated or, with a negative size, freed.
QUARRY_API void count_foreign_block(Allocator& allocator, std::int64_t bytes) noexcept;

/// Sets the bytes that the foreign allocator holds.
QUARRY_API void set_foreign_bytes(Allocator& allocator, std::size_t bytes) noexcept;

/// Has Quarry call `trim` when `device` runs short.
QUARRY_API void set_foreign_trim(Device device, void (*trim)(int ordinal)) noexcept;

}  // namespace quarry::detail
