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

/// Whether there are two GPUs, and the second can be given access to the first one's memory.
[[nodiscard]] inline bool has_peer_gpus() {
  int peers = 0;
  const cudaError_t status = gpu_count() >= 2 ? cudaDeviceCanAccessPeer(&peers, 1, 0) : cudaSuccess;
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  return peers != 0;
}

}  // namespace quarry::test
