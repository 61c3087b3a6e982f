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

static_assert(std::same_as<quarry::ThrustVector<int>,
                           thrust::device_vector<int, quarry::ThrustAllocator<int>>>);
static_assert(cuda::mr::resource_with<quarry::CcclResource, cuda::mr::device_accessible>);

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
  const auto span = quarry::to_mdspan(image);
  EXPECT_TRUE(span.data_handle() == image.data() && span.extent(1) == 2 && span.stride(0) == 1);
  EXPECT_EQ(span.stride(1) * sizeof(int), image.layout().pitch(1));
}

TEST_P(Interop, PinnedResourceHoldsAContainer) {
  quarry::PinnedResource pinned(context());
  const std::pmr::vector<int> values(1000, 7, &pinned);
  EXPECT_TRUE(values.back() == 7 && values.get_allocator().resource() == &pinned);
}

TEST_P(Interop, DlpackTakesOverABuffer) {
#if __has_include(<dlpack/dlpack.h>)
  const Context ctx = context();
  quarry::DlpackTensor image = quarry::to_dlpack(ctx.allocate<float>(quarry::Extent{100, 3}));
  const DLTensor& seen = image->dl_tensor;
  EXPECT_TRUE(seen.ndim == 2 && seen.shape[0] == 3 && seen.shape[1] == 100 && seen.strides[1] == 1);
  EXPECT_TRUE(seen.dtype.code == kDLFloat && seen.dtype.bits == 32);
  EXPECT_EQ(seen.device.device_type, on_host() ? kDLCPU : kDLCUDA);
  DLManagedTensor* for_the_consumer = image.release();
  for_the_consumer->deleter(for_the_consumer);
  EXPECT_EQ(quarry::to_dlpack(ctx.allocate<int>(5), ctx.stream())->dl_tensor.shape[0], 5);
  EXPECT_EQ(quarry::to_dlpack(ctx.allocate_batch<int>(2, 5))->dl_tensor.shape[0], 2);
#ifdef DLPACK_MAJOR_VERSION
  EXPECT_EQ(quarry::to_versioned_dlpack(ctx.allocate<int>(5))->version.major, 1U);
  EXPECT_EQ(quarry::to_versioned_dlpack(ctx.allocate<int>(5), ctx.stream())->dl_tensor.ndim, 1);
#endif
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
#else
  GTEST_SKIP() << "needs dlpack/dlpack.h";
#endif
}

TEST(HostInterop, AdaptorsForAGpuRefuseTheHostDevice) {
  const Context host = Context::host();
  const auto call = [](void*, std::size_t&, cudaStream_t) { return cudaSuccess; };
  EXPECT_THROW(static_cast<void>(quarry::thrust_policy(host)), InvalidArgument);
  EXPECT_THROW(quarry::CcclResource{host}, InvalidArgument);
  EXPECT_THROW(quarry::run_cub(host, call), InvalidArgument);
}

TEST_F(GpuInterop, AKernelTakesViewsAndSpans) {
  const Context ctx = Context::for_device(0);
  const auto image = ctx.allocate<int>(quarry::Extent{2, 2});
  const auto amounts = ctx.upload({10, 20});
  ctx.ascending(image);
  const quarry::View<int> view = amounts.view();
  const cuda::std::span<int> span = view;
  add_to_rows<<<2, 2, 0, ctx.stream()>>>(image.view(), span);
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
  quarry::run_cub(ctx, [&](void* storage, std::size_t& bytes, cudaStream_t stream) {
    EXPECT_TRUE(stream == ctx.stream().get() && (storage == nullptr || live_bytes() >= 100));
    bytes = 100;
    return cudaSuccess;
  });
  EXPECT_EQ(ctx.allocator()->stats().allocations, 1U);

  const quarry::CcclResource cccl(ctx);
  const cuda::stream_ref stream(ctx.stream().get());
  cccl.deallocate(stream, cccl.allocate(stream, 100), 100);
  cccl.deallocate_sync(cccl.allocate_sync(100), 100);
  cccl.deallocate_async(cccl.allocate_async(100, 512, stream), 100, 512, stream);
  cccl.deallocate(cccl.allocate(100), 100);
  EXPECT_EQ(ctx.allocator()->stats().allocations, 5U);
}

TEST_F(GpuInterop, PyTorchCallbacksUseTheStandardContext) {
  void* block = quarry_torch_allocate(1000, 0, nullptr);
  quarry_torch_record_stream(block, nullptr);
  EXPECT_EQ(live_bytes(), 1000U);
  quarry_torch_free(block, 1000, 0, nullptr);
  quarry_torch_empty_cache();
  quarry_torch_set_memory_fraction(1e-6, 0);
  EXPECT_THROW(quarry_torch_allocate(64 * mib, 0, nullptr), quarry::OutOfMemory);
  quarry_torch_set_memory_fraction(1, 0);
}

}  // namespace
}  // namespace release
