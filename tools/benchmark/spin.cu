#include <cuda_runtime.h>

#include <quarry/error.hpp>

#include "benchmark/spin.hpp"

namespace quarry::bench {
namespace {

/// It divides the number of threads that a multiprocessor holds, on every GPU.
constexpr int threads_per_block = 256;

__device__ std::uint64_t nanoseconds_now() {
  std::uint64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__global__ void spin_and_write(std::uint64_t nanoseconds, char* memory, std::size_t bytes) {
  if (threadIdx.x == 0) {
    for (const std::uint64_t start = nanoseconds_now(); nanoseconds_now() - start < nanoseconds;) {
    }
    if (blockIdx.x == 0) memory[0] = memory[bytes - 1] = 1;
  }
  __syncthreads();  // The other threads keep their places, so that no other kernel gets them.
}

/// As many blocks as can run at once.
unsigned blocks_that_fill(Device device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, device.ordinal()), "cudaDeviceGetAttribute");
    return value;
  };
  return attribute(cudaDevAttrMultiProcessorCount) *
         (attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads_per_block);
}

}  // namespace

void spin(const Stream& stream, std::chrono::nanoseconds time, void* memory, std::size_t bytes,
          Width width) {
  cudaLaunchConfig_t config{};
  config.gridDim = width == Width::whole_gpu ? blocks_that_fill(stream.device()) : 1;
  config.blockDim = threads_per_block;
  config.stream = stream;
  check_cuda(cudaLaunchKernelEx(&config, spin_and_write, static_cast<std::uint64_t>(time.count()),
                                static_cast<char*>(memory), bytes),
             "launching a kernel");
}

}  // namespace quarry::bench
