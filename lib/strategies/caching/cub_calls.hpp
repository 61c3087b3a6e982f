#pragma once

#include <driver_types.h>

#include <cstddef>
#include <unordered_map>

#include "core/budget.hpp"

namespace quarry::detail {

/// What CUB's allocator calls in place of CUDA. It keeps CUB within the limit, and remembers the
/// memory and the event that CUB would leak if its allocation failed half way.
class CubCalls {
 public:
  explicit CubCalls(Budget& budget) noexcept : budget_(budget) {}

  /// That of the allocator that this thread is calling.
  static inline thread_local CubCalls* current = nullptr;

  cudaError_t allocate(void** pointer, std::size_t bytes);
  cudaError_t free(void* pointer) noexcept;
  cudaError_t create_event(cudaEvent_t* event, unsigned flags) noexcept;

  /// CUB takes a failed query to mean that the block is idle. This takes it to mean busy.
  static cudaError_t query_event(cudaEvent_t event) noexcept;

  /// Keeps, or frees, the memory and event made since either was last called.
  void commit() noexcept;
  void roll_back() noexcept;

  void free_all() noexcept;

 private:
  Budget& budget_;
  std::unordered_map<void*, std::size_t> sizes_;
  void* new_memory_ = nullptr;
  cudaEvent_t new_event_ = nullptr;
};

}  // namespace quarry::detail
