#include "strategies/caching/cub_calls.hpp"

#include <cuda_runtime_api.h>

#include "platform/driver.hpp"

namespace quarry::detail {

cudaError_t CubCalls::allocate(void** pointer, std::size_t bytes) {
  const bool obtained = budget_.obtain(bytes, [&] {
    if (!had_memory(cudaMalloc(pointer, bytes), "cudaMalloc")) return false;
    Rollback rollback([&] { cudaFree(*pointer); });
    sizes_.emplace(*pointer, bytes);
    rollback.commit();
    new_memory_ = *pointer;
    return true;
  });
  return obtained ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t CubCalls::free(void* pointer) noexcept {
  if (const auto block = sizes_.extract(pointer)) {
    check_quietly(cudaFree(pointer), "free device memory");
    budget_.unreserve(block.mapped());
  }
  return cudaSuccess;
}

cudaError_t CubCalls::create_event(cudaEvent_t* event, unsigned flags) noexcept {
  const CUresult status = driver.cuEventCreate(event, flags);
  if (status == CUDA_SUCCESS) new_event_ = *event;
  return static_cast<cudaError_t>(status);
}

cudaError_t CubCalls::query_event(cudaEvent_t event) noexcept {
  return driver.cuEventQuery(event) == CUDA_SUCCESS ? cudaSuccess : cudaErrorNotReady;
}

void CubCalls::commit() noexcept {
  new_memory_ = nullptr;
  new_event_ = nullptr;
}

void CubCalls::roll_back() noexcept {
  if (new_memory_ != nullptr) free(new_memory_);
  if (new_event_ != nullptr) driver.cuEventDestroy(new_event_);
  commit();
}

void CubCalls::free_all() noexcept {
  while (!sizes_.empty()) free(sizes_.begin()->first);
}

}  // namespace quarry::detail
