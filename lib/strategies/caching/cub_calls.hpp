#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <map>
#include <utility>

#include "accounting/reserved_counter.hpp"
#include "platform/driver.hpp"

namespace quarry::detail {

/// What CUB's allocator calls in place of CUDA. It keeps CUB within the limit, and remembers the
/// memory and the event that CUB would leak if its allocation failed half way.
///
/// `cudaFree` waits for the device, and CUB calls it under locks. So `free` only sets memory aside,
/// for the caller to pass from `take_freed` to `give_back` once it holds no lock.
class CubCalls {
 public:
  /// The size of each block, by its address.
  using Blocks = std::map<void*, std::size_t>;

  explicit CubCalls(ReservedCounter& reserved) noexcept : reserved_(reserved) {}

  /// The `CubCalls` of the allocator that this thread is calling.
  static inline thread_local CubCalls* current = nullptr;

  cudaError_t allocate(void** pointer, std::size_t bytes) {
    // The entry is made first, so that nothing can fail once there is memory to free.
    Blocks spare{{nullptr, bytes}};
    Blocks::node_type entry = spare.extract(spare.begin());
    if (!reserved_.obtain(bytes,
                          [&] { return had_memory(cudaMalloc(pointer, bytes), "cudaMalloc"); })) {
      return cudaErrorMemoryAllocation;
    }
    entry.key() = new_memory_ = *pointer;
    held_.insert(std::move(entry));
    return cudaSuccess;
  }

  cudaError_t free(void* pointer) noexcept {
    freed_.insert(held_.extract(pointer));
    return cudaSuccess;
  }

  [[nodiscard]] bool has_freed() const noexcept { return !freed_.empty(); }
  [[nodiscard]] Blocks take_freed() noexcept { return std::exchange(freed_, {}); }

  /// Gives blocks back to the device, which waits for its work. It needs no lock.
  void give_back(const Blocks& blocks) const noexcept {
    for (const auto& [pointer, bytes] : blocks) {
      check_quietly(cudaFree(pointer), "free device memory");
      reserved_.unreserve(bytes);
    }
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

  void give_back_all() noexcept { give_back(std::exchange(held_, {})); }

 private:
  ReservedCounter& reserved_;
  Blocks held_;
  Blocks freed_;
  void* new_memory_ = nullptr;
  cudaEvent_t new_event_ = nullptr;
};

}  // namespace quarry::detail
