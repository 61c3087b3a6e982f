// A user's program. It runs on a GPU if there is one, and prints "45 caught".

#include <cuda_runtime_api.h>

#include <iostream>
#include <numeric>
#include <vector>

#include <quarry/quarry.hpp>

#ifdef __CUDACC__
namespace {

struct Identity {
  __host__ __device__ int operator()(std::size_t i) const { return static_cast<int>(i); }
};

}  // namespace
#endif

int main() {
  int gpus = 0;
  const bool has_gpu = cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0;
  const quarry::Context ctx = has_gpu ? quarry::Context::create(0) : quarry::Context::host();
  ctx.set_allocator("pool:limit=1GiB");
#ifdef __CUDACC__
  const std::vector<int> values = ctx.generate<int>(10, Identity{}).to_host();
#else
  const std::vector<int> values = ctx.ascending<int>(10, 0, 1).to_host();
#endif
  std::cout << std::accumulate(values.begin(), values.end(), 0);
  try {
    ctx.set_allocator("puddle");
  } catch (const quarry::InvalidArgument&) {
    std::cout << " caught\n";
  }
}
