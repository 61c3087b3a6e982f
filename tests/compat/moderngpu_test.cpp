#include <quarry/compat/moderngpu.hpp>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <thread>

#include "compat/fixture.hpp"
#include "harness/child.hpp"

namespace quarry::test {
namespace {

using mgpu::ContextPtr;
using mgpu::CudaDevice;

class ModernGpu : public Compat {};
QUARRY_RUN_UNDER_EACH_STRATEGY(ModernGpu);

template <class T>
std::vector<T> contents(const MGPU_MEM(T) & memory) {
  std::vector<T> values;
  ok(memory->ToHost(values));
  return values;
}

/// An allocator as users write them.
class CountingAlloc : public mgpu::CudaAlloc {
 public:
  CountingAlloc(CudaDevice& device, int& live) : CudaAlloc(device), live_(live) {}

  cudaError_t Malloc(std::size_t bytes, void** pointer) override {
    if (bytes > 100) return cudaErrorNotPermitted;
    ++live_;
    return cudaMalloc(pointer, bytes);
  }
  bool Free(void* pointer) override {
    --live_;
    return cudaFree(pointer) == cudaSuccess;
  }
  void Clear() override {}

 private:
  int& live_;
};

TEST_P(ModernGpu, MemoryIsSharedAndOutlivesItsContext) {
  MGPU_MEM(int) first = mgpu::CreateCudaDevice(0)->Malloc<int>(10);
  MGPU_MEM(int) second;
  EXPECT_FALSE(second);
  second.swap(first);
  first = second;
  mgpu::CudaDeviceMem<int>* bare = first;
  EXPECT_EQ(bare, second.get());
  EXPECT_EQ(bare->AddRef(), 3);
  int* data = *first;
  EXPECT_EQ(data, first->get());
  EXPECT_EQ(first->Size(), 10U);

  first.reset();
  second.reset();
  EXPECT_EQ(live_bytes(), 40U);
  bare->Release();
}

/// Frees a block of `freeing` that a stream is still reading, and writes a new one of `taking`.
void write_after_free(mgpu::CudaContext& freeing, std::size_t freed_bytes,
                      mgpu::CudaContext& taking, std::size_t taken_bytes) {
  const RawStream reader = raw_stream();
  MGPU_MEM(char) memory = freeing.Malloc<char>(freed_bytes);
  write(0, reader.get(), {memory->get(), freed_bytes, 1});
  check(0, reader.get(), {memory->get(), freed_bytes, 1}, slowly);
  memory.reset();
  memory = taking.Malloc<char>(taken_bytes);
  write(0, cudaStreamLegacy, {memory->get(), taken_bytes, 2});
  EXPECT_EQ(mismatches(0), 0U);
}

TEST_P(ModernGpu, AFreedBlockGoesToNoOtherContextOrSizeWhileAnyStreamMayTouchIt) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  const ContextPtr other = mgpu::CreateCudaDevice(0);
  for (const std::size_t bytes : {4_KiB, 20_MiB}) {
    write_after_free(*context, bytes, *other, bytes);
    write_after_free(*context, bytes, *context, bytes / 4 * 3);
  }
}

TEST_P(ModernGpu, WhatTheOriginalGivesToCudaFreeIsNotReusedWhileAnyStreamMayTouchIt) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  write_after_free(*context, 65_MiB, *context, 65_MiB);
  mgpu::CudaContext& standard = mgpu::CudaContext::StandardContext();
  for (const std::size_t bytes : {1_KiB, 40_MiB, 40_MiB, 40_MiB}) {
    write_after_free(standard, bytes, standard, bytes);
  }
}

TEST_P(ModernGpu, ALoopOfTemporariesWaitsForNoOtherStreamAndStaysLevel) {
  if (std::string_view(GetParam()) == "direct") GTEST_SKIP() << "each of its frees is cudaFree";
  const ContextPtr context = mgpu::CreateCudaDeviceStream(0);
  const auto sort = [&] {
    for (const std::size_t bytes : {16_MiB, 4_KiB}) {
      const MGPU_MEM(char) temporary = context->Malloc<char>(bytes);
      write(0, context->Stream(), {temporary->get(), bytes, 1});
    }
  };
  sort();
  const std::size_t reserved = reserved_bytes();
  const RawStream other = raw_stream();
  const Busy busy(other.get());
  for (int turn = 0; turn < 600; ++turn) sort();
  EXPECT_TRUE(busy.still());
  EXPECT_EQ(reserved_bytes(), reserved);
}

TEST_P(ModernGpu, TheNextContextTakesOverAnEndedOnesMemoryBehindItsWork) {
  const RawStream reader = raw_stream();
  std::size_t reserved = 0;
  for (std::uint32_t job = 0; job < 5; ++job) {
    const MGPU_MEM(char) memory = mgpu::CreateCudaDevice(0)->Malloc<char>(20_MiB);
    write(0, cudaStreamLegacy, {memory->get(), 20_MiB, job});
    ok(cudaStreamSynchronize(cudaStreamLegacy));
    check(0, reader.get(), {memory->get(), 20_MiB, job}, slowly);
    if (job == 0) reserved = reserved_bytes();
    EXPECT_EQ(reserved_bytes(), reserved);
  }
}

TEST_P(ModernGpu, CopiesElementsBytesAndVectors) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  const std::vector<int> host = counting(4, 1);
  const MGPU_MEM(int) a = context->Malloc(host);
  const MGPU_MEM(int) b = context->Malloc(host.data() + 1, 3);
  ok(a->FromHost(counting(2, 5)));
  ok(a->FromHost(counting(2, 7), 1));
  ok(a->FromHost(12, 4, host.data()));
  EXPECT_THAT(contents(a), ElementsAre(7, 6, 3, 1));
  ok(a->ToDevice(b->get(), 1));
  ok(a->ToDevice(12, 4, b->get() + 2));
  EXPECT_THAT(contents(b), ElementsAre(7, 3, 1));
  ok(a->FromHost(host.data(), 4));
  ok(a->FromDevice(b->get(), 1));
  ok(a->FromDevice(8, 8, b->get()));

  std::vector<int> back(9);
  ok(a->ToHost(back, 3));
  EXPECT_THAT(back, ElementsAre(7, 2, 7));
  ok(b->ToHost(back.data(), 2));
  ok(b->ToHost(8, 4, &back[2]));
  EXPECT_THAT(back, ElementsAre(7, 3, 1));

  EXPECT_EQ(b->ToHost(back, 4), cudaErrorInvalidValue);
  EXPECT_EQ(b->FromHost(host), cudaErrorInvalidValue);
  EXPECT_EQ(a->FromHost(back, 4), cudaErrorInvalidValue);
  EXPECT_EQ(b->ToHost(9, 4, back.data()), cudaErrorInvalidValue);
  EXPECT_EQ(a->ToDevice(b->get(), 4), cudaErrorInvalidValue);
  EXPECT_EQ(back, contents(b));
}

TEST_P(ModernGpu, CopiesBetweenBarePointers) {
  const ContextPtr context = mgpu::CreateCudaDeviceStream(0);
  const MGPU_MEM(int) memory = context->Malloc<int>(5);
  int* data = *memory;
  ok(mgpu::copyHtoD(data, counting(2, 1)));
  ok(mgpu::copyHtoD(data + 2, counting(1, 3).data(), 1));
  ok(mgpu::copyDtoD(data + 3, data, 1));
  ok(mgpu::copyDtoD(data + 4, data + 3, 1, context->Stream()));
  std::vector<int> back;
  ok(mgpu::copyDtoH(back, data, 5));
  ok(mgpu::copyDtoH(back.data(), data + 2, 1));
  EXPECT_EQ(mgpu::copyDtoH(back, data, 6), cudaErrorInvalidValue);
  EXPECT_EQ(mgpu::copyDtoD(data, data + 1, 6, nullptr), cudaErrorInvalidValue);
  EXPECT_THAT(back, ElementsAre(3, 2, 3, 1, 1));
}

TEST_P(ModernGpu, ADeviceCopyReachesMemoryFromTheStreamsOfEitherGpu) {
  QUARRY_NEEDS_GPUS(2);
  const ContextPtr here = mgpu::CreateCudaDeviceStream(0);
  const MGPU_MEM(int) memory = here->Malloc(std::vector{7, 0, 0, 0});
  const CurrentDevice other_gpu(1);
  const RawStream there = raw_stream(cudaStreamDefault);
  int* data = *memory;
  ok(mgpu::copyDtoD(data + 1, data, 1));
  ok(mgpu::copyDtoD(data + 2, data + 1, 1, there.get()));
  ok(cudaStreamSynchronize(there.get()));
  ok(mgpu::copyDtoD(data + 3, data + 2, 1, here->Stream()));
  EXPECT_THAT(contents(memory), ElementsAre(7, 7, 7, 7));
  EXPECT_EQ(current_device(), 1);
}

TEST_P(ModernGpu, ADeviceCopyCanBeCapturedIntoAGraph) {
  const MGPU_MEM(int) memory = mgpu::CreateCudaDevice(0)->Malloc(counting(2, 1));
  const RawStream stream = raw_stream();
  Capture capture(stream.get());
  ok(mgpu::copyDtoD(memory->get() + 1, memory->get(), 1, stream.get()));
  const Executable graph = instantiate(capture.end());
  EXPECT_THAT(contents(memory), ElementsAre(1, 2));
  ok(cudaGraphLaunch(graph.get(), stream.get()));
  ok(cudaStreamSynchronize(stream.get()));
  EXPECT_THAT(contents(memory), ElementsAre(1, 1));
}

TEST_P(ModernGpu, ACopyFollowsTheWorkOnBothOfTheContextsStreams) {
  const ContextPtr context = mgpu::CreateCudaDeviceStream(0);
  const MGPU_MEM(int) memory = context->Malloc<int>(100);
  write(0, context->Stream(), {memory->get(), 400, 1}, slowly);
  EXPECT_THAT(contents(memory), Each(1));

  write(0, context->Stream(), {memory->get(), 400, 2}, slowly);
  ok(cudaEventRecord(context->Event(), context->Stream()));
  ok(cudaStreamWaitEvent(context->AuxStream(), context->Event(), 0));
  write(0, context->AuxStream(), {memory->get(), 400, 3});
  EXPECT_THAT(contents(memory), Each(3));
}

TEST_P(ModernGpu, GenFuncRunsInOrderWithState) {
  const auto sums = [sum = 0](std::size_t i) mutable { return sum += static_cast<int>(i); };
  EXPECT_THAT(contents(mgpu::CreateCudaDevice(0)->GenFunc<int>(4, sums)), ElementsAre(0, 1, 3, 6));
}

TEST_P(ModernGpu, FactoriesCoverTheirWholeRange) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  const auto sevens = contents(context->Fill(3, 7));
  const auto evens = contents(context->FillAscending(3, 4, 2));
  const auto dice = contents(context->SortRandom(1000, 1, 6));
  const auto reals = contents(context->GenRandom(1000, 10.0F, 12.0F));
  const auto wide = contents(context->GenRandom<std::int64_t>(1000, 0, std::int64_t{1} << 60));
  const auto same = contents(context->GenRandom(2, 0.5, 0.5));
  EXPECT_EQ(context->Fill(0, 1)->Size(), 0U);
  EXPECT_THROW(context->GenRandom(1, 2, 1), InvalidArgument);
  QUARRY_NEEDS_KERNELS();

  EXPECT_THAT(sevens, ElementsAre(7, 7, 7));
  EXPECT_THAT(evens, ElementsAre(4, 6, 8));
  EXPECT_TRUE(std::ranges::is_sorted(dice));
  EXPECT_EQ(dice.front(), 1);
  EXPECT_EQ(dice.back(), 6);
  EXPECT_NEAR(std::ranges::min(reals), 10.05F, 0.0501F);
  EXPECT_NEAR(std::ranges::max(reals), 11.95F, 0.05F);
  EXPECT_GT(std::ranges::max(wide), std::int64_t{1} << 59);
  EXPECT_THAT(same, Each(0.5));
}

TEST_P(ModernGpu, MemoryGoesBackToTheAllocatorThatMadeIt) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  MGPU_MEM(int) before = context->Malloc<int>(1);
  int live = 0;
  {
    const mgpu::AllocPtr own(new CountingAlloc(context->Device(), live));
    context->SetAllocator(own);
    EXPECT_EQ(context->GetAllocator(), own.get());
    EXPECT_EQ(&own->Device(), &context->Device());
  }
  MGPU_MEM(int) after = context->Malloc(counting(2, 1));
  EXPECT_THAT(QUARRY_MESSAGE(CudaError, context->Malloc<int>(26)), HasSubstr("NotPermitted"));
  context->SetAllocator(new mgpu::CudaAllocSimple(context->Device()));
  before = context->Malloc(contents(after));
  EXPECT_EQ(find_raw(before->get()).value().allocator->spec(), "direct");
  EXPECT_EQ(live, 1);
  after.reset();
  EXPECT_EQ(live, 0);
}

TEST_P(ModernGpu, BucketsCacheUpToTheirCapacity) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  const mgpu::intrusive_ptr<mgpu::CudaAllocBuckets> buckets(
      new mgpu::CudaAllocBuckets(context->Device()));
  context->SetAllocator(buckets);
  buckets->SetCapacity(3_MiB, 2_MiB);
  EXPECT_EQ(buckets->Capacity(), 3_MiB);
  const auto kept = context->Malloc<char>(1_MiB);
  context->Malloc<char>(1_MiB);
  EXPECT_EQ(buckets->Committed(), 1_MiB);
  EXPECT_EQ(buckets->Allocated(), 2_MiB);
  EXPECT_TRUE(buckets->SanityCheck());
  buckets->Clear();
  EXPECT_EQ(buckets->Allocated(), 1_MiB);

  context->Malloc<char>(1_MiB);
  context->Malloc<char>(2_MiB);
  EXPECT_EQ(buckets->Allocated(), 3_MiB);
  buckets->SetCapacity(100_MiB, 2_MiB);
  EXPECT_EQ(context->Malloc<char>(8_MiB)->Size(), 8_MiB);
  EXPECT_EQ(buckets->Allocated(), 1_MiB);
  EXPECT_FALSE(buckets->Free(buckets.get()));
}

TEST_P(ModernGpu, ThreadsShareAContextAndItsMemory) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  const MGPU_MEM(int) shared = context->Malloc(counting(8, 1));
  const auto work = [&] {
    for (int turn = 0; turn < 20; ++turn) {
      const MGPU_MEM(int) held = shared;
      context->SetAllocator(new mgpu::CudaAllocQuarry(Context::for_device(0)));
      EXPECT_EQ(contents(context->Malloc(contents(held))), counting(8, 1));
    }
  };
  const std::array threads{std::jthread(work), std::jthread(work), std::jthread(work)};
}

TEST_P(ModernGpu, ErrorsAreThrownAndNameTheirCause) {
  const ContextPtr context = mgpu::CreateCudaDevice(0);
  EXPECT_THROW(context->Malloc<char>(too_many_bytes), OutOfMemory);
  EXPECT_THROW(context->Malloc<int>(-1), InvalidArgument);
  EXPECT_THROW(context->SetAllocator(nullptr), InvalidArgument);
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, mgpu::CreateCudaDevice(99)), HasSubstr("device 99"));
  const char* argv[] = {"program", "0th"};
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, mgpu::CreateCudaDevice(2, argv)), HasSubstr("0th"));
}

TEST_P(ModernGpu, TimesWorkOnAnAttachedStream) {
  const RawStream stream = raw_stream();
  const ContextPtr context = mgpu::CreateCudaDeviceAttachStream(stream.get());
  EXPECT_EQ(context->Stream(), stream.get());
  const MGPU_MEM(int) memory = context->Malloc<int>(1);
  const auto work = [&] { write(0, stream.get(), {memory->get(), 4, 1}, slowly); };
  const double least = std::chrono::duration<double>(slowly).count() / 2;

  context->Start();
  work();
  EXPECT_GT(context->Split(), least);
  work();
  EXPECT_LT(context->Throughput(100, 2), 200 / least);
  context->Timer().Start();

  mgpu::CudaEvent event;
  mgpu::CudaEvent untimed(cudaEventDisableTiming);
  cudaEvent_t handle = untimed;
  event.Swap(untimed);
  work();
  ok(cudaEventRecord(event, stream.get()));
  ok(cudaEventSynchronize(handle));
  EXPECT_EQ(cudaStreamQuery(stream.get()), cudaSuccess);
}

TEST(CompatModernGpu, FindsAndDescribesDevices) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    ASSERT_EQ(CudaDevice::DeviceCount(), gpu_count());
    const int last = gpu_count() - 1;
    std::string ordinal = std::to_string(last);
    char* argv[] = {ordinal.data(), ordinal.data()};
    const ContextPtr context = mgpu::CreateCudaDeviceStream(2, argv, true);
    EXPECT_NE(context->Stream(), nullptr);
    EXPECT_EQ(&CudaDevice::Selected(), &CudaDevice::ByOrdinal(last));
    EXPECT_EQ(&mgpu::CudaContext::StandardContext(), &mgpu::CudaContext::StandardContext(last));
    const MGPU_MEM(int) memory = mgpu::CudaContext::StandardContext().Malloc(counting(2, 1));

    EXPECT_EQ(mgpu::CreateCudaDevice(1, argv)->Stream(), nullptr);
    EXPECT_EQ(current_device(), 0);
    EXPECT_THAT(contents(memory), ElementsAre(1, 2));
    EXPECT_EQ(mgpu::CreateCudaDeviceAttachStream(0, nullptr)->Device().Ordinal(), 0);
    context->SetActive();
    EXPECT_EQ(current_device(), last);

    const DeviceProperties native = Device(last).properties();
    EXPECT_EQ(context->Device().Prop().totalGlobalMem, native.total_bytes);
    EXPECT_EQ(context->NumSMs(), native.multiprocessors);
    EXPECT_EQ(context->ArchVersion(), 100 * native.compute_major + 10 * native.compute_minor);
    EXPECT_EQ(context->PTXVersion(), context->ArchVersion());
    EXPECT_EQ(context->PTXVersion({500, 520, 9900}), 520);
    EXPECT_THAT(context->DeviceString(), HasSubstr(native.name));
  });
}

TEST(ModernGpuStandardContext, IsWholeAgainAfterAResetAndSaysWhyMemoryRanOut) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    for (int job = 0; job < 2; ++job) {
      ok(cudaSetDevice(0));
      mgpu::CudaContext& context = mgpu::CudaContext::StandardContext();
      context.PageLocked()[0] = job;
      ok(cudaEventRecord(context.Event(), context.AuxStream()));
      EXPECT_GE(context.Split(), 0);
      Context::for_device(0).set_allocator("pool:limit=8MiB");
      EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, context.Malloc<char>(9_MiB)), HasSubstr("limit"));
      ok(cudaDeviceReset());
    }
  });
}

}  // namespace
}  // namespace quarry::test
