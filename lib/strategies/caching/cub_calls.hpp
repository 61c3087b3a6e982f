#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <unordered_map>

#include "core/reserved_counter.hpp"
#include "platform/driver.hpp"

namespace quarry::detail {

/// What CUB's allocator calls in place of CUDA. It keeps CUB within the limit, and remembers the
/// memory and the event that CUB would leak if its allocation failed half way.
class CubCalls {
 public:
  explicit CubCalls(ReservedCounter& reserved) noexcept : reserved_(reserved) {}

  /// The `CubCalls` of the allocator that this thread is calling.
  static inline thread_local CubCalls* current = nullptr;

  cudaError_t allocate(void** pointer, std::size_t bytes) {
    const bool obtained = reserved_.obtain(bytes, [&] {
      if (!had_memory(cudaMalloc(pointer, bytes), "cudaMalloc")) return false;
      Rollback rollback([&] { cudaFree(*pointer); });
      sizes_.emplace(*pointer, bytes);
      rollback.commit();
      new_memory_ = *pointer;
      return true;
    });
    return obtained ? cudaSuccess : cudaErrorMemoryAllocation;
  }

  cudaError_t free(void* pointer) noexcept {
    if (const auto block = sizes_.extract(pointer)) {
      check_quietly(cudaFree(pointer), "free device memory");
      reserved_.unreserve(block.mapped());
    }
    return cudaSuccess;
  }

  cudaError_t create_event(cudaEvent_t* event, unsigned flags) noexcept {
    const CUresult status = driver.cuEventCreate(event, flags);
    if (status == CUDA_SUCCESS) new_event_ = *event;
    return static_cast<cudaError_t>(status);
  }

  /// CUB takes a failed query to mean that the block is idle. This takes it to mean busy.
  static cudaError_t query_event(cudaEvent_t event) noexcept {
    return driver.cuEventQuery(event) == CUDA_SUCCESS ? cudaSuccess : cudaErrorNotReady;
  }

  /// Keeps the memory and the event that the latest allocation made.
  void commit() noexcept {
    new_memory_ = nullptr;
    new_event_ = nullptr;
  }

  /// Frees them, unless they were committed.
  void roll_back() noexcept {
    if (new_memory_ != nullptr) free(new_memory_);
    if (new_event_ != nullptr) driver.cuEventDestroy(new_event_);
    commit();
  }

  void free_all() noexcept {
    while (!sizes_.empty()) free(sizes_.begin()->first);
  }

 private:
  ReservedCounter& reserved_;
  std::unordered_map<void*, std::size_t> sizes_;
  void* new_memory_ = nullptr;
  cudaEvent_t new_event_ = nullptr;
};

}  // namespace quarry::detail
