// The C++ adaptors, with their examples from docs/interop.md. They share one file because Thrust's
// headers are slow to compile.

#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE

#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <complex>
#include <cub/device/device_reduce.cuh>
#include <vector>

#include <quarry/detail/memory_kind.hpp>
#include <quarry/interop/cccl.hpp>
#include <quarry/interop/cub.hpp>
#include <quarry/interop/pmr.hpp>
#include <quarry/interop/thrust.hpp>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"

#if __has_include(<dlpack/dlpack.h>)
#include <quarry/interop/dlpack.hpp>
#endif

#define NEEDS_KERNELS() \
  if (simulated()) GTEST_SKIP() << "needs a real GPU"

namespace quarry::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

/// A context with a pool of its own, all of whose blocks must be back by the end of the test.
class WithPool {
 public:
  explicit WithPool(Device device) : ctx(Context::create(device)) {
    ctx.set_allocator("pool");
    pool = ctx.allocator();
  }

  ~WithPool() {
    EXPECT_EQ(pool->stats().live_bytes, 0U);
    EXPECT_EQ(mismatches(ctx.device()), 0U);
  }

  WithPool(const WithPool&) = delete;
  WithPool& operator=(const WithPool&) = delete;

  /// Frees a block that the context's stream has yet to read, and returns its address.
  void* free_in_use(std::size_t bytes) const {
    const auto buffer = ctx.allocate<char>(bytes);
    const Pattern pattern = fresh_pattern(buffer);
    write(ctx.device(), ctx.stream(), pattern);
    check(ctx.device(), ctx.stream(), pattern, slowly);
    return buffer.data();
  }

  Context ctx;
  std::shared_ptr<Allocator> pool;
};

TEST(Adaptors, ThatNeedAGpuRefuseTheHostDevice) {
  const Context host = Context::host();
  const auto call = [](void*, std::size_t&, cudaStream_t) { return cudaSuccess; };
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, ThrustAllocator<int>(host)), HasSubstr("Thrust"));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, thrust_policy(host)), HasSubstr("Thrust"));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, run_cub(host, call)), HasSubstr("CUB"));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, CcclResource(host)), HasSubstr("CCCL"));
}

TEST(Thrust, SortsAVectorWithTemporariesFromTheContext) {
  QUARRY_NEEDS_GPUS(1);
  NEEDS_KERNELS();
  const WithPool with(0);
  const Context& ctx = with.ctx;
  quarry::ThrustVector<int> keys(1000, ctx);
  const auto policy = quarry::thrust_policy(ctx);
  thrust::sequence(policy, keys.begin(), keys.end(), 1000, -1);
  thrust::sort(policy, keys.begin(), keys.end());
  EXPECT_EQ(keys[0], 1);
  EXPECT_EQ(keys[999], 1000);
  EXPECT_EQ(with.pool->stats().live_bytes, 4000U);
  EXPECT_GE(with.pool->stats().deallocations, 1U);

  const Busy busy(ctx.stream());
  thrust::sequence(thrust_policy_nosync(ctx), keys.begin(), keys.end(), 1000, -1);
  EXPECT_TRUE(busy.still());
}

TEST(Thrust, AVectorKeepsItsAllocatorThroughSwapsAndMoves) {
  QUARRY_NEEDS_GPUS(1);
  NEEDS_KERNELS();
  const WithPool with(0);
  ThrustVector<int> first(10, 7, with.ctx);
  with.ctx.set_allocator("direct");
  ThrustVector<int> second(5, with.ctx);
  first.resize(100);
  second = std::move(first);
  EXPECT_EQ(second[9], 7);
  EXPECT_EQ(with.pool->stats().live_bytes, 400U);
  EXPECT_EQ(with.ctx.allocator()->stats().live_bytes, 0U);
}

TEST(Thrust, AVectorsMemoryIsReadyOnEveryStreamAndItsFreeWaitsForThemAll) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  with.pool->set_limit(64_MiB);
  const ThrustAllocator<char> allocator = ThrustAllocator<int>(with.ctx);
  const RawStream other = raw_stream();
  void* const address = with.free_in_use(48_MiB);

  const thrust::device_ptr<char> memory = allocator.allocate(48_MiB);
  EXPECT_EQ(memory.get(), address);
  const Pattern pattern = fresh_pattern(memory.get(), 48_MiB);
  write(0, other.get(), pattern);
  check(0, other.get(), pattern, slowly);
  allocator.deallocate(memory, 48_MiB);
  EXPECT_EQ(cudaStreamQuery(other.get()), cudaSuccess);
  with.free_in_use(48_MiB);
}

TEST(Thrust, AVectorThatIsDroppedInACaptureStaysWithTheGraph) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  const ThrustAllocator<char> allocator(with.ctx);
  const thrust::device_ptr<char> dropped = allocator.allocate(1_MiB);
  Capture capture(with.ctx.stream());
  allocator.deallocate(dropped, 1_MiB);
  const Graph graph = capture.end();
  const thrust::device_ptr<char> next = allocator.allocate(1_MiB);
  EXPECT_NE(next.get(), dropped.get());
  allocator.deallocate(next, 1_MiB);
}

TEST(Thrust, MakingAVectorHoldsUpNoStreamAndSuitsATexture) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  const ThrustAllocator<char> allocator(with.ctx);
  std::vector<thrust::device_ptr<char>> blocks;
  {
    const Busy busy(with.ctx.stream());
    while (blocks.size() < 4) blocks.push_back(allocator.allocate(100));
    ok(cudaStreamSynchronize(cudaStreamLegacy));
    EXPECT_TRUE(busy.still());
  }
  for (const auto block : blocks) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block.get()) % 512, 0U);
    allocator.deallocate(block, 100);
  }
}

TEST(Cub, SumsABuffer) {
  QUARRY_NEEDS_GPUS(1);
  NEEDS_KERNELS();
  const WithPool with(0);
  const Context& ctx = with.ctx;
  auto values = ctx.ascending(100, /*first*/ 1);
  auto total = ctx.allocate<int>(1);
  quarry::run_cub(ctx, [&](void* storage, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceReduce::Sum(storage, bytes, values.data(), total.data(), 100, stream);
  });
  EXPECT_THAT(total.to_host(), ElementsAre(5050));
}

TEST(Cub, GetsStorageEvenForZeroBytesAndFreesItAfterAFailure) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  for (const std::size_t needed : {std::size_t{0}, 1_MiB}) {
    const auto call = [&](void* storage, std::size_t& bytes, cudaStream_t stream) {
      EXPECT_EQ(stream, with.ctx.stream().get());
      if (storage == nullptr) return bytes = needed, cudaSuccess;
      EXPECT_GE(with.pool->stats().live_bytes, needed);
      return cudaErrorInvalidValue;
    };
    EXPECT_THAT(QUARRY_MESSAGE(CudaError, run_cub(with.ctx, call)), HasSubstr("running a CUB"));
  }
}

TEST(Cccl, AllocatesInStreamOrder) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  const Context& ctx = with.ctx;
  void* const address = with.free_in_use(4096);
  quarry::CcclResource resource(ctx);
  const cuda::stream_ref stream(ctx.stream().get());
  void* block = resource.allocate(stream, 4096);
  resource.deallocate(stream, block, 4096);
  EXPECT_EQ(block, address);

  const RawStream other = raw_stream();
  block = resource.allocate_async(4096, 1024, other.get());
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % 1024, 0U);
  write(0, other.get(), fresh_pattern(block, 4096));
  resource.deallocate_async(block, 4096, 1024, other.get());
}

TEST(Cccl, ASynchronousBlockIsReadyOnEveryStreamAndGoesBackAfterASwap) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  const CcclResource resource(with.ctx);
  const RawStream other = raw_stream();
  with.pool->set_limit(64_MiB);
  void* const address = with.free_in_use(48_MiB);
  void* const block = resource.allocate(48_MiB);
  EXPECT_EQ(block, address);
  write(0, other.get(), fresh_pattern(block, 48_MiB), slowly);

  EXPECT_TRUE(resource == CcclResource(with.ctx));
  with.ctx.set_allocator("direct");
  EXPECT_TRUE(resource != CcclResource(with.ctx));
  resource.deallocate(block, 48_MiB);
  EXPECT_EQ(cudaStreamQuery(other.get()), cudaSuccess);
}

class Pmr : public OnEachDevice {};

TEST_P(Pmr, HoldsAStandardContainer) {
  const Context ctx = Context::create(device());
  quarry::PinnedResource pinned(ctx);
  std::pmr::vector<float> samples(1000, 0.5F, &pinned);
  EXPECT_EQ(pinned.allocator()->stats().live_bytes, 4000U);
  EXPECT_THAT(ctx.upload(samples).to_host(), Each(0.5F));
  EXPECT_EQ(detail::memory_kind(device(), samples.data()),
            device().is_host() ? detail::MemoryKind::pageable : detail::MemoryKind::pinned);

  void* const empty = pinned.allocate(0, 4096);
  EXPECT_NE(empty, nullptr);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(empty) % 4096, 0U);
  pinned.deallocate(empty, 0, 4096);
  EXPECT_EQ(pinned.allocator()->stats().live_bytes, 4000U);
}

QUARRY_RUN_ON_EACH_DEVICE(Pmr);

TEST(PinnedContainer, MayGoWhileACopyIsStillToReadIt) {
  QUARRY_NEEDS_GPUS(1);
  const WithPool with(0);
  PinnedResource pinned(with.ctx);
  const auto target = with.ctx.allocate<int>(1000);
  {
    const std::pmr::vector<int> ones(1000, 1, &pinned);
    with.free_in_use(1_KiB);
    ok(cudaMemcpyAsync(target.data(), ones.data(), 4000, cudaMemcpyDefault, with.ctx.stream()));
  }
  const std::pmr::vector<int> twos(1000, 2, &pinned);
  EXPECT_THAT(target.to_host(), Each(1));
}

#if __has_include(<dlpack/dlpack.h>)

template <class Owner>
concept CanExport = requires { to_dlpack(std::declval<Owner>()); };
static_assert(CanExport<Buffer<int>> && CanExport<Batch<float>>);
static_assert(!CanExport<Buffer<int>&> && !CanExport<View<int>> && !CanExport<Buffer<int*>>);

class Dlpack : public OnEachDevice {
 protected:
  template <class T>
  static std::array<int, 2> code_and_bits() {
    const DLDataType type = to_dlpack(Context::create(device()).allocate<T>(0))->dl_tensor.dtype;
    return {type.code, type.bits};
  }
};

TEST_P(Dlpack, DescribesAPitchedBufferAndFreesItThroughTheDeleter) {
  if (!device().is_host()) NEEDS_KERNELS();
  const WithPool with(device());
  const Context& ctx = with.ctx;
  auto image = ctx.allocate<float>(quarry::Extent{/*width*/ 100, /*height*/ 3});
  image.fill(1.0F);
  quarry::DlpackTensor tensor = quarry::to_dlpack(std::move(image));  // shape 3, 100
  DLManagedTensor* for_the_consumer = tensor.release();

  const DLTensor& seen = for_the_consumer->dl_tensor;
  EXPECT_EQ(seen.device.device_type, device().is_host() ? kDLCPU : kDLCUDA);
  EXPECT_THAT(std::vector(seen.shape, seen.shape + seen.ndim), ElementsAre(3, 100));
  EXPECT_THAT(std::vector(seen.strides, seen.strides + seen.ndim), ElementsAre(128, 1));
  std::vector<float> last_row(100);
  copy(View(last_row.data(), 100), ctx.view(static_cast<float*>(seen.data) + 256, 100));
  EXPECT_THAT(last_row, Each(1.0F));
  EXPECT_EQ(with.pool->stats().live_bytes, 3 * 512U);
  for_the_consumer->deleter(for_the_consumer);
}

TEST_P(Dlpack, NamesEachKindOfElement) {
  EXPECT_THAT(code_and_bits<std::int8_t>(), ElementsAre(kDLInt, 8));
  EXPECT_THAT(code_and_bits<std::uint64_t>(), ElementsAre(kDLUInt, 64));
  EXPECT_THAT(code_and_bits<__half>(), ElementsAre(kDLFloat, 16));
  EXPECT_THAT(code_and_bits<__nv_bfloat16>(), ElementsAre(kDLBfloat, 16));
  EXPECT_THAT(code_and_bits<std::complex<double>>(), ElementsAre(kDLComplex, 128));
}

TEST_P(Dlpack, OrdersTheConsumersStreamBetweenTheProducerAndTheFree) {
  const WithPool with(device());
  const Stream consumer = Stream::create(device());
  auto buffer = with.ctx.allocate<std::int8_t>(1_MiB);
  const Pattern pattern = fresh_pattern(buffer);
  write(device(), with.ctx.stream(), pattern, slowly);
  DlpackTensor tensor = to_dlpack(std::move(buffer), consumer);
  check(device(), consumer, pattern, slowly);
  tensor.reset();
  with.free_in_use(1_MiB);
}

TEST_P(Dlpack, AConsumerThatNamedNoStreamMayDropTheTensorWhileItsKernelsRun) {
  const WithPool with(device());
  const Stream consumer = Stream::create(device());
  auto buffer = with.ctx.allocate<std::int8_t>(1_MiB);
  const Pattern pattern = fresh_pattern(buffer);
  write(device(), with.ctx.stream(), pattern);
  DlpackTensor tensor = to_dlpack(std::move(buffer));
  check(device(), consumer, pattern, slowly);
  tensor.reset();
  with.free_in_use(1_MiB);
}

TEST_P(Dlpack, LeavesTheCallerABufferThatItCannotDescribe) {
  using Pair = std::complex<float>;
  const WithPool with(device());
  auto odd = with.ctx.allocate(Layout<Pair, 2>({1, 2}, /*row_pitch*/ 12));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, to_dlpack(std::move(odd))), HasSubstr("12"));
  EXPECT_EQ(with.pool->stats().live_bytes, 24U);
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, to_dlpack(Buffer<int>())), HasSubstr("no device"));
}

QUARRY_RUN_ON_EACH_DEVICE(Dlpack);

TEST(DlpackOnAGpu, TellsPinnedAndManagedMemoryApart) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  const auto kind = [&](const char* spec) {
    ctx.set_allocator(spec);
    return to_dlpack(ctx.allocate<std::int8_t>(1))->dl_tensor.device.device_type;
  };
  EXPECT_EQ(kind("pool"), kDLCUDA);
  EXPECT_EQ(kind("pinned"), kDLCUDAHost);
  EXPECT_EQ(kind("managed"), kDLCUDAManaged);
}

#else

TEST(Dlpack, IsAvailable) { GTEST_SKIP() << "needs dlpack/dlpack.h"; }

#endif

}  // namespace
}  // namespace quarry::test
