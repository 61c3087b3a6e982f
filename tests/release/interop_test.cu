// The headers of interop/, with mdspan.hpp, and what else needs nvcc.

#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE

#include <thrust/sequence.h>

#include <cuda/std/span>

#include <quarry/interop/cccl.hpp>
#include <quarry/interop/cub.hpp>
#include <quarry/interop/pmr.hpp>
#include <quarry/interop/pytorch.hpp>
#include <quarry/interop/thrust.hpp>
#include <quarry/mdspan.hpp>

#if __has_include(<dlpack/dlpack.h>)
#include <quarry/interop/dlpack.hpp>
#endif

#include "common.hpp"
#include "digest.hpp"

namespace release {
namespace {

class Interop : public OnEachDevice {};
RELEASE_ON_EACH_DEVICE(Interop);
class GpuInterop : public OnGpu {};

struct Square {
  __host__ __device__ int operator()(std::size_t i) const { return static_cast<int>(i * i); }
};

__global__ void add_to_rows(quarry::View<int, 2> image, cuda::std::span<int> amounts) {
  image(threadIdx.x, blockIdx.x) += amounts[blockIdx.x];
}

TEST_P(Interop, GenerateCallsTheFunctionWithEachIndex) {
  const Context ctx = context();
  EXPECT_EQ(ctx.generate<int>(4, Square{}).to_host(), Ints({0, 1, 4, 9}));
  Digest digest;
  for_each_number([&]<class T>(T) { digest.add(ctx.generate<T>(5003, Ramp<T>{}).to_host()); });
  EXPECT_EQ(digest.value, ramp_digest);
  const auto image = ctx.allocate<int>(quarry::Extent{2, 2});
  ctx.generate(image, Square{});
  EXPECT_EQ(image.to_host(), Ints({0, 1, 4, 9}));
  const quarry::Mdspan<int, 2> span = quarry::to_mdspan(image);
  EXPECT_TRUE(span.data_handle() == image.data() && span.extent(1) == 2 && span.stride(0) == 1);
  EXPECT_EQ(span.stride(1) * sizeof(int), image.layout().pitch(1));
}

TEST_P(Interop, PinnedResourceHoldsAContainer) {
  quarry::PinnedResource pinned(context());
  const std::pmr::vector<int> values(1000, 7, &pinned);
  EXPECT_TRUE(values.back() == 7 && pinned.allocator()->stats().live_bytes == 4000);
}

TEST_P(Interop, DlpackTakesOverABuffer) {
#if __has_include(<dlpack/dlpack.h>)
  const Context ctx = context();
  quarry::DlpackTensor image = quarry::to_dlpack(ctx.allocate<float>(quarry::Extent{100, 3}));
  const DLTensor& seen = image->dl_tensor;
  EXPECT_TRUE(seen.ndim == 2 && seen.shape[0] == 3 && seen.shape[1] == 100 && seen.strides[1] == 1);
  EXPECT_TRUE(seen.dtype.code == kDLFloat && seen.dtype.bits == 32);
  EXPECT_EQ(seen.device.device_type, on_host() ? kDLCPU : kDLCUDA);
  quarry::DlpackDeleter()(image.release());
  EXPECT_EQ(quarry::to_dlpack(ctx.allocate<int>(5), ctx.stream())->dl_tensor.shape[0], 5);
  EXPECT_EQ(quarry::to_dlpack(ctx.allocate_batch<int>(2, 5))->dl_tensor.shape[0], 2);
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
#else
  GTEST_SKIP() << "needs dlpack/dlpack.h";
#endif
}

TEST(HostInterop, AdaptorsForAGpuRefuseTheHostDevice) {
  const Context host = Context::host();
  const auto call = [](void*, std::size_t&, cudaStream_t) { return cudaSuccess; };
  EXPECT_THROW(quarry::ThrustAllocator<int>{host}, InvalidArgument);
  EXPECT_THROW(quarry::CcclResource{host}, InvalidArgument);
  EXPECT_THROW(quarry::run_cub(host, call), InvalidArgument);
}

TEST_F(GpuInterop, AKernelTakesViewsAndSpans) {
  const Context ctx = Context::for_device(0);
  const auto image = ctx.allocate<int>(quarry::Extent{2, 2});
  const auto amounts = ctx.upload({10, 20});
  ctx.ascending(image);
  add_to_rows<<<2, 2, 0, ctx.stream()>>>(image.view(), amounts);
  EXPECT_EQ(image.to_host(), Ints({10, 11, 22, 23}));
}

TEST_F(GpuInterop, ThrustRunsOnAContext) {
  const Context ctx = Context::for_device(0);
  quarry::ThrustVector<int> keys(1000, ctx);
  thrust::sequence(quarry::thrust_policy_nosync(ctx), keys.begin(), keys.end(), 1);
  thrust::sequence(quarry::thrust_policy(ctx), keys.begin(), keys.begin() + 1, 7);
  EXPECT_EQ(keys[0], 7);
  EXPECT_EQ(keys[999], 1000);
  EXPECT_EQ(live_bytes(), 4000U);
}

TEST_F(GpuInterop, AdaptorsTakeMemoryFromAContext) {
  const Context ctx = Context::for_device(0);
  const quarry::ThrustAllocator<char> thrust = quarry::ThrustAllocator<int>();
  const quarry::ThrustAllocator<char>::pointer memory = thrust.allocate(100);
  EXPECT_TRUE(live_bytes() == 100 && thrust == quarry::ThrustAllocator<char>(ctx));
  thrust.deallocate(memory, 100);

  quarry::run_cub(ctx, [&](void* storage, std::size_t& bytes, cudaStream_t stream) {
    EXPECT_TRUE(stream == ctx.stream().get() && (storage == nullptr || live_bytes() >= 100));
    bytes = 100;
    return cudaSuccess;
  });
  EXPECT_EQ(ctx.allocator()->stats().allocations, 2U);

  const quarry::CcclResource cccl(ctx);
  const cuda::stream_ref stream(ctx.stream().get());
  get_property(cccl, cuda::mr::device_accessible{});
  cccl.deallocate(stream, cccl.allocate(stream, 100), 100);
  cccl.deallocate(stream, cccl.allocate(stream, 100, 512), 100, 512);
  cccl.deallocate_async(cccl.allocate_async(100, 512, stream), 100, 512, stream);
  cccl.deallocate_sync(cccl.allocate_sync(100), 100);
  cccl.deallocate_sync(cccl.allocate_sync(100, 512), 100, 512);
  cccl.deallocate(cccl.allocate(100), 100);
  cccl.deallocate(cccl.allocate(100, 512), 100, 512);
  EXPECT_TRUE(ctx.allocator()->stats().allocations == 9 && cccl == quarry::CcclResource(ctx));
}

TEST_F(GpuInterop, PyTorchCallbacksUseTheStandardContext) {
  void* block = quarry_torch_allocate(1000, 0, nullptr);
  quarry_torch_record_stream(block, nullptr);
  EXPECT_EQ(live_bytes(), 1000U);
  quarry_torch_free(block, 1000, 0, nullptr);
  quarry_torch_empty_cache();
  quarry_torch_set_memory_fraction(0.5, 0);
  EXPECT_EQ(Context::for_device(0).allocator()->limit(), Device(0).memory().total_bytes / 2);
}

}  // namespace
}  // namespace release
