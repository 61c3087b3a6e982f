#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

namespace quarry::test {

/// How many GPUs there are; zero without a driver. Any other failure is of a GPU that is there, and
/// throws, so that no test is skipped for it.
[[nodiscard]] inline int gpu_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice ||
      status == cudaErrorStubLibrary) {
    return 0;
  }
  throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace quarry::test
