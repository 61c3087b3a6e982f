#include <algorithm>
#include <map>
#include <random>
#include <thread>

#include <quarry/diagnostics.hpp>
#include <quarry/raw.hpp>

#include "served/program.hpp"

namespace quarry::test {
namespace {

using ::testing::HasSubstr;

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

std::pair<CUdeviceptr, std::size_t> range_at(const void* pointer) {
  std::pair<CUdeviceptr, std::size_t> range;
  QUARRY_RAW(cuMemGetAddressRange, 3020)(&range.first, &range.second, address(pointer));
  return range;
}

TEST(CudaMalloc, ReusesAFreedBlockWithOneWaitAndNoAllocation) {
  under_quarry_run([] {
    char* block = cuda_malloc(32_MiB);
    EXPECT_EQ(served_stats().live_bytes, 32_MiB);
    const RawStream stream = raw_stream();
    write(0, stream.get(), {block, 32_MiB, 1}, slowly);
    ok(cudaFree(block));
    EXPECT_EQ(cudaStreamQuery(stream.get()), cudaSuccess);
    EXPECT_EQ(cuda_malloc(31_MiB), block);
    EXPECT_EQ(sim::calls("cuMemAlloc"), 1U);
    EXPECT_EQ(sim::calls("cuMemFree"), 0U);
    EXPECT_EQ(sim::calls("cuCtxSynchronize"), 1U);
  });
}

TEST(CudaMalloc, NeverWaitsForTheDeviceWhileThereIsRoom) {
  under_quarry_run([] {
    for (const std::size_t bytes : {1_KiB, 500_MiB, 900_MiB}) ok(cudaFree(cuda_malloc(bytes)));
    const RawStream stream = raw_stream();
    const Busy busy(stream.get());
    for (const std::size_t bytes : {3_KiB, 1_KiB, 10_MiB, 4_GiB}) cuda_malloc(bytes);
    EXPECT_TRUE(busy.still());
  });
}

TEST(CudaMalloc, RefusesAFreeOfAnythingButALiveBlocksStart) {
  under_quarry_run([] {
    char* block = cuda_malloc(1_MiB);
    EXPECT_EQ(cudaFree(block + 512), cudaErrorInvalidValue);
    EXPECT_FALSE(free_raw(block));
    EXPECT_EQ(cudaFree(block), cudaSuccess);
    EXPECT_EQ(cudaFree(block), cudaErrorInvalidValue);
    EXPECT_EQ(cudaFreeAsync(block, nullptr), cudaErrorInvalidValue);
    EXPECT_NE(cuda_malloc(1_MiB), cuda_malloc(1_MiB));
  });
}

TEST(CudaMalloc, AnswersForTheBlockAndNotForItsMemory) {
  under_quarry_run([] {
    ok(cudaFree(cuda_malloc(8_MiB)));
    char* block = cuda_malloc(5_MiB + 3);
    EXPECT_EQ(range_at(block), std::pair(address(block), 5_MiB + 3));
    EXPECT_EQ(range_at(block + 5_MiB), range_at(block));
    EXPECT_EQ(range_at(block + 6_MiB).second, 0U);
    ok(cudaFree(block));
    EXPECT_EQ(range_at(block).second, 0U);
    unsigned type = 0;
    EXPECT_EQ(QUARRY_RAW(cuPointerGetAttribute, 4000)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                                      address(block)),
              CUDA_ERROR_INVALID_VALUE);
  });
}

TEST(CudaMalloc, GivesNoLaterBlockAnEarlierOnesNameOrProperty) {
  under_quarry_run([] {
    const auto attribute = [](CUpointer_attribute which, const char* block) {
      std::uint64_t value = 0;
      ok(QUARRY_RAW(cuPointerGetAttribute, 4000)(&value, which, address(block)));
      return value;
    };
    char* block = cuda_malloc(4_MiB);
    const std::uint64_t id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, block);
    ok(cudaFree(block));
    block = cuda_malloc(4_MiB);
    EXPECT_NE(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, block), id);
    ok(cudaFree(block));

    block = cuda_malloc(4_MiB);
    const unsigned on = 1;
    ok(QUARRY_RAW(cuPointerSetAttribute, 6000)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                               address(block)));
    ok(cudaFree(block));
    EXPECT_EQ(attribute(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, cuda_malloc(4_MiB)), 0U);
  });
}

TEST(CudaMalloc, HoldsLittleBeyondItsPeakWhateverTheSizes) {
  under_quarry_run(KeepFreed::on, [] {
    std::mt19937_64 random(1);
    std::map<char*, std::size_t> live;
    std::size_t rounded = 0;
    std::size_t peak = 0;
    const auto pages = [](std::size_t bytes) { return (bytes + 2_MiB - 1) / 2_MiB * 2_MiB; };
    for (int step = 0; step < 4000; ++step) {
      if (live.size() < 1 + (random() % 30)) {
        const std::size_t bytes = 1 + (random() % (1_KiB << (random() % 19)));
        ASSERT_TRUE(live.emplace(cuda_malloc(bytes), bytes).second);
        peak = std::max(peak, rounded += pages(bytes));
        continue;
      }
      const auto freed =
          std::next(live.begin(), static_cast<std::ptrdiff_t>(random() % live.size()));
      ok(cudaFree(freed->first));
      rounded -= pages(freed->second);
      live.erase(freed);
      const std::size_t spare = sim::device_bytes / 256;
      ASSERT_LE(sim::bytes_in_use(0), rounded + spare + (sim::device_bytes / 16));
      ASSERT_LE(sim::bytes_in_use(0), (2 * (peak + spare)) + spare);
    }
    EXPECT_LT(sim::calls("cuMemAlloc"), 500U);
    for (const auto& [block, bytes] : live) ok(cudaFree(block));
    Context::for_device(0).allocator()->trim();
    EXPECT_EQ(sim::bytes_in_use(0), 0U);
    EXPECT_EQ(served_stats().reserved_bytes, 0U);
  });
}

TEST(CudaMalloc, CountsItsCacheAsFreeAndGivesItToAnyCallThatRunsShort) {
  under_quarry_run(KeepFreed::on, [] {
    const std::size_t at_first = free_memory();
    const auto fill_caches = [&] {
      ok(cudaFree(cuda_malloc(1_GiB)));
      ok(cudaFreeAsync(cuda_malloc_async(4_GiB, nullptr), nullptr));
      EXPECT_GE(sim::bytes_in_use(0), 5_GiB);
      EXPECT_EQ(free_memory(), at_first);
    };
    fill_caches();
    ok(cudaFree(cuda_malloc(at_first)));
    fill_caches();
    ok(cudaFreeAsync(cuda_malloc_async(at_first, nullptr), nullptr));
    fill_caches();
    const RawPool own_pool;
    EXPECT_NE(own_pool.allocate(at_first, nullptr), 0U);
  });
}

TEST(CudaMalloc, SharesALimitWithThePool) {
  under_quarry_run(
      [] {
        EXPECT_EQ(free_memory(), 100_MiB);
        ok(cudaFree(cuda_malloc(80_MiB)));
        char* ordered = cuda_malloc_async(60_MiB, nullptr);
        void* refused = &ordered;
        EXPECT_EQ(cudaMalloc(&refused, 60_MiB), cudaErrorMemoryAllocation);
        EXPECT_EQ(refused, nullptr);
        ok(cudaFreeAsync(ordered, nullptr));
        cuda_malloc(98_MiB);
        for (int count = 0; count < 4; ++count) cuda_malloc(256_KiB);
        EXPECT_EQ(cudaMalloc(&refused, 2_MiB), cudaErrorMemoryAllocation);
        EXPECT_LE(served_stats().peak_reserved_bytes, 100_MiB);
      },
      "pool:limit=100MiB");
}

TEST(CudaMalloc, RuinsACaptureOnlyWhereTheDriverWould) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    ok(cudaFree(cuda_malloc(1_MiB)));
    {
      const Capture capture(stream.get(), cudaStreamCaptureModeThreadLocal);
      std::thread([] { ok(cudaFree(cuda_malloc(1_MiB))); }).join();
      EXPECT_TRUE(capture.valid());
    }
    char* block = cuda_malloc(1_MiB);
    {
      const sim::ExpectedViolations violations;
      const Capture capture(stream.get());
      EXPECT_EQ(cudaFree(block), cudaErrorStreamCaptureUnsupported);
      EXPECT_FALSE(capture.valid());
    }
    const std::size_t waits = sim::calls("cuCtxSynchronize");
    EXPECT_EQ(cudaFree(block), cudaSuccess);
    EXPECT_EQ(sim::calls("cuCtxSynchronize"), waits + 1);  // The ruined capture counts no more.
  });
}

TEST(CudaMalloc, LeavesTheFreeToTheDriverOnceAPeerHasAccess) {
  under_quarry_run([] {
    char* block = cuda_malloc(4_MiB);
    char* ordered = cuda_malloc_async(4_MiB, nullptr);
    drain(0);
    CUcontext owner = nullptr;
    ok(QUARRY_RAW(cuCtxGetCurrent, 4000)(&owner));
    const CurrentDevice current(1);
    ok(QUARRY_RAW(cuCtxEnablePeerAccess, 4000)(owner, 0));
    for (char* each : {block, ordered}) write(1, nullptr, {each, 4_MiB, 1});
    drain(1);
    ok(cudaFree(block));
    EXPECT_EQ(sim::calls("cuMemFree"), 1U);
    EXPECT_EQ(current_device(), 1);
  });
}

TEST(CudaMalloc, LeavesOtherContextsAndGpusWithoutThePoolAlone) {
  under_quarry_run([] {
    ok(cudaFree(cuda_malloc(1_KiB)));
    for (const bool is_green : {false, true}) {
      ok(QUARRY_RAW(cuCtxSetCurrent, 4000)(sim::create_context(is_green)));
      ok(cudaFree(cuda_malloc(1_MiB)));
    }
    ok(cudaSetDevice(sim::device_without_virtual_memory));
    ok(cudaFree(cuda_malloc(1_MiB)));
    EXPECT_EQ(sim::calls("cuMemFree"), 3U);
    EXPECT_EQ(served_stats().allocations, 1U);
  });
}

TEST(CudaMalloc, LosesEverythingInAResetButTheLiveStreamOrderedBlocks) {
  under_quarry_run([] {
    cuda_malloc(1_GiB);
    ok(cudaFree(cuda_malloc(500_MiB)));
    cudaStream_t stream = raw_stream().release();
    char* survivor = cuda_malloc_async(64_MiB, stream);
    write(0, stream, {survivor, 64_MiB, 7});
    ok(cudaFreeAsync(cuda_malloc_async(1_GiB, stream), stream));
    ok(cudaDeviceReset());
    EXPECT_EQ(sim::bytes_in_use(0), 64_MiB);

    const RawStream next = raw_stream();
    ok(cudaFreeAsync(cuda_malloc_async(1_MiB, next.get()), next.get()));
    EXPECT_TRUE(holds(0, next.get(), {survivor, 64_MiB, 7}));
    ok(cudaFreeAsync(survivor, next.get()));
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(next.get()));
    EXPECT_LT(sim::bytes_in_use(0), 64_MiB);
  });
}

TEST(CudaMalloc, FailsAsTheDriverDoesAfterAFaultAndInAHostFunction) {
  under_quarry_run([] {
    static cudaStream_t stream = raw_stream().release();
    static char* plain = cuda_malloc(1_MiB);
    static char* ordered = cuda_malloc_async(1_MiB, stream);
    ok(cudaFree(cuda_malloc(1_MiB)));
    static cudaError_t expected = cudaErrorNotPermitted;
    const auto expect_failures = [](void* /*data*/) {
      void* block = nullptr;
      EXPECT_EQ(cudaMalloc(&block, 1_MiB), expected);
      EXPECT_EQ(cudaMallocAsync(&block, 1_MiB, stream), expected);
      EXPECT_EQ(cudaFree(plain), expected);
      EXPECT_EQ(cudaFree(ordered), expected);
      EXPECT_EQ(cudaFreeAsync(ordered, stream), expected);
    };
    const sim::ExpectedViolations violations;
    ok(cudaLaunchHostFunc(stream, expect_failures, nullptr));
    drain(0);
    sim::set_sticky_error(0);
    expected = cudaErrorIllegalAddress;
    expect_failures(nullptr);
    EXPECT_EQ(served_stats().live_bytes, 2_MiB);
  });
}

TEST(CudaMalloc, LeaksNothingWhicheverCallFails) {
  under_quarry_run([] {
    ok(cudaFree(cuda_malloc(1)));
    for (std::size_t call = 1;; ++call) {
      Context::for_device(0).allocator()->trim();
      EXPECT_EQ(sim::bytes_in_use(0), 0U);
      const sim::FailingCall failing(call, cudaErrorUnknown);
      void* block = nullptr;
      const cudaError_t status = cudaMalloc(&block, 5_MiB);
      if (failing.failed().empty()) return;
      if (status == cudaSuccess) ok(cudaFree(block));
      EXPECT_EQ(served_stats().live_bytes, 0U);
    }
  });
}

TEST(CudaMalloc, IsChecked) {
  under_quarry_run(
      [] {
        std::vector<Misuse::Kind> seen;
        char* block = cuda_malloc(1000);
        Context::for_device(0).allocator()->set_misuse_handler(
            [&](const Misuse& misuse) { seen.push_back(misuse.kind); });
        EXPECT_EQ(address(block) % 512, 0U);
        EXPECT_EQ(range_at(block + 1), std::pair(address(block), std::size_t{1000}));
        ok(cudaMemsetAsync(block, 0, 1001, nullptr));
        ok(cudaFree(block));
        EXPECT_EQ(cudaFree(block), cudaErrorInvalidValue);
        ok(cudaFreeAsync(cuda_malloc(1000), nullptr));
        EXPECT_EQ(seen, (std::vector{Misuse::Kind::overrun, Misuse::Kind::double_free}));
        EXPECT_EQ(served_stats().live_bytes, 0U);
      },
      "pool:check");
}

TEST(CudaMalloc, NamesAMisspeltOption) {
  under_quarry_run(
      [] {
        void* block = nullptr;
        EXPECT_EQ(cudaMalloc(&block, 1), cudaErrorInvalidValue);
      },
      "pool:limt=1GiB", HasSubstr("limt"));
}

class CudaMallocOn : public ::testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Each, CudaMallocOn,
                         ::testing::Values("direct", "caching", "async", "pool:poison"));

TEST_P(CudaMallocOn, LeavesItToTheProgramToEnablePeerAccess) {
  under_quarry_run(
      [] {
        char* block = cuda_malloc(1_MiB);
        CUcontext owner = nullptr;
        ok(QUARRY_RAW(cuCtxGetCurrent, 4000)(&owner));
        ok(cudaSetDevice(1));
        cuda_malloc(1_MiB);
        EXPECT_EQ(QUARRY_RAW(cuCtxEnablePeerAccess, 4000)(owner, 0), CUDA_SUCCESS);
        write(1, nullptr, {block, 1_MiB, 1});
      },
      GetParam());
}

TEST_P(CudaMallocOn, CountsEachBlockOnceAndWaitsAtItsFree) {
  under_quarry_run(
      [] {
        const RawStream stream = raw_stream();
        for (std::uint32_t round = 0; round < 3; ++round) {
          char* plain = cuda_malloc(3_MiB);
          char* ordered = cuda_malloc_async(1_MiB, stream.get());
          EXPECT_EQ(served_stats().live_bytes, 4_MiB);
          write(0, stream.get(), {plain, 3_MiB, round}, slowly);
          ok(cudaFreeAsync(ordered, stream.get()));
          ok(cudaFree(plain));
          EXPECT_EQ(cudaStreamQuery(stream.get()), cudaSuccess);
        }
        EXPECT_EQ(served_stats().live_bytes, 0U);
      },
      GetParam());
}

}  // namespace
}  // namespace quarry::test
