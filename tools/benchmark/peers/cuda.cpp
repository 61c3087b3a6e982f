#include "benchmark/peers/cuda.hpp"

#include <cuda_runtime_api.h>

#include <cstdint>
#include <cub/util_allocator.cuh>
#include <limits>
#include <new>

#include <quarry/error.hpp>

#include "benchmark/peers/peer.hpp"

namespace quarry::bench {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) [[likely]] {
    return;
  }
  if (status != cudaErrorMemoryAllocation) check_cuda(status, action);
  static_cast<void>(cudaGetLastError());
  throw std::bad_alloc();
}

class CudaMalloc final : public tools::InlinedTarget<CudaMalloc> {
 public:
  void* allocate(std::size_t bytes, std::size_t /*stream*/) override {
    void* pointer = nullptr;
    check(cudaMalloc(&pointer, bytes), "cudaMalloc");
    return pointer;
  }

  void deallocate(void* pointer, std::size_t /*bytes*/, std::size_t /*stream*/) override {
    check(cudaFree(pointer), "cudaFree");
  }
};

class CudaMallocAsync final : public tools::InlinedTarget<CudaMallocAsync> {
 public:
  explicit CudaMallocAsync(const Setup& setup) : streams_(setup) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, setup.device().ordinal()};
    check(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate");
    auto threshold = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold),
          "cudaMemPoolSetAttribute");
  }

  ~CudaMallocAsync() override {
    // A pool with frees pending would hand its memory back later, in the next measurement.
    cudaDeviceSynchronize();
    cudaMemPoolTrimTo(pool_, 0);
    cudaMemPoolDestroy(pool_);
  }

  void* allocate(std::size_t bytes, std::size_t stream) override {
    void* pointer = nullptr;
    check(cudaMallocFromPoolAsync(&pointer, bytes, pool_, streams_[stream]), "cudaMallocAsync");
    return pointer;
  }

  void deallocate(void* pointer, std::size_t /*bytes*/, std::size_t stream) override {
    check(cudaFreeAsync(pointer, streams_[stream]), "cudaFreeAsync");
  }

  [[nodiscard]] std::optional<std::size_t> peak_reserved_bytes() const override {
    std::uint64_t bytes = 0;
    check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &bytes),
          "cudaMemPoolGetAttribute");
    return bytes;
  }

  void trim() override { check(cudaMemPoolTrimTo(pool_, 0), "cudaMemPoolTrimTo"); }

  void replace_stream(std::size_t number, const Stream& stream) override {
    streams_.replace(number, stream);
  }

 private:
  PeerStreams streams_;
  cudaMemPool_t pool_ = nullptr;
};

class Cub final : public tools::InlinedTarget<Cub> {
 public:
  explicit Cub(const Setup& setup) : streams_(setup), device_(setup.device().ordinal()) {}

  // Naming the device saves CUB a call of cudaGetDevice.
  void* allocate(std::size_t bytes, std::size_t stream) override {
    void* pointer = nullptr;
    check(cache_.DeviceAllocate(device_, &pointer, bytes, streams_[stream]), "DeviceAllocate");
    return pointer;
  }

  void deallocate(void* pointer, std::size_t /*bytes*/, std::size_t /*stream*/) override {
    check(cache_.DeviceFree(device_, pointer), "DeviceFree");
  }

 private:
  PeerStreams streams_;
  int device_;
  cub::CachingDeviceAllocator cache_{/*bin_growth=*/2U, /*min_bin=*/8U};
};

}  // namespace

tools::Target* make_cuda_malloc(const Setup& /*setup*/) { return new CudaMalloc(); }

tools::Target* make_cuda_malloc_async(const Setup& setup) { return new CudaMallocAsync(setup); }

tools::Target* make_cub(const Setup& setup) { return new Cub(setup); }

}  // namespace quarry::bench
