#pragma once

#include <driver_types.h>

#include <cstddef>

#include <quarry/detail/export.hpp>

// The callbacks of PyTorch's `CUDAPluggableAllocator`, over each GPU's standard context. They are
// for C++ programs on libtorch. They have C names so that they can be looked up, but they throw,
// because PyTorch has no other way to learn of a failure.
//
// As on PyTorch's own allocator, a freed block stays with its stream while there is room.
extern "C" {

/// The `alloc_fn`. Out of memory is `c10::OutOfMemoryError`, or `quarry::OutOfMemory` in a process
/// that has not loaded PyTorch's shared libraries.
QUARRY_API void* quarry_torch_allocate(std::size_t bytes, int device, cudaStream_t stream);

/// The `free_fn`. `stream` is the one that the block was allocated on.
QUARRY_API void quarry_torch_free(void* pointer, std::size_t bytes, int device,
                                  cudaStream_t stream) noexcept;

/// For `set_record_stream_fn`. It ignores memory that is not Quarry's.
QUARRY_API void quarry_torch_record_stream(void* pointer, cudaStream_t stream);

/// For `set_reset_fn`. It trims on the devices in use, and initialises no other.
QUARRY_API void quarry_torch_empty_cache();

/// For `set_memory_fraction_fn`. It limits tensors, and no other memory of the process.
QUARRY_API void quarry_torch_set_memory_fraction(double fraction, int device);
}
