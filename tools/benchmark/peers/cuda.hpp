#pragma once

#include "benchmark/contender.hpp"

namespace quarry::bench {

/// `cudaMalloc` and `cudaFree`.
MakeTarget make_cuda_malloc;

/// `cudaMallocAsync` on a pool that never gives memory back.
MakeTarget make_cuda_malloc_async;

/// `cub::CachingDeviceAllocator` with a bin for every power of two, and no cap on its cache.
MakeTarget make_cub;

}  // namespace quarry::bench
