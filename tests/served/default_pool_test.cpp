// The default pool's attributes, trims and release threshold cover the blocks that Quarry serves.

#include <array>
#include <thread>
#include <vector>

#include "served/program.hpp"
#include "support/arithmetic.hpp"

namespace quarry::test {
namespace {

std::uint64_t pool_attribute(cudaMemPoolAttr attribute) {
  std::uint64_t value = 0;
  ok(cudaMemPoolGetAttribute(default_pool(), attribute, &value));
  return value;
}

TEST(CudaMallocAsync, AnswersForTheDefaultPoolAndForItsBlocks) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    char* block = cuda_malloc_async(100_MiB + 1, stream.get());
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrUsedMemCurrent), 100_MiB + 1);
    const auto inside = reinterpret_cast<CUdeviceptr>(block) + 90_MiB;
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
    ok(QUARRY_RAW(cuMemGetAddressRange, 3020)(&start, &bytes, inside));
    EXPECT_EQ(std::pair(pointer_to(start), bytes),
              std::pair(static_cast<void*>(block), 100_MiB + 1));

    const unsigned on = 1;
    unsigned read = 0;
    ok(QUARRY_RAW(cuPointerSetAttribute, 6000)(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, inside));
    ok(QUARRY_RAW(cuPointerGetAttribute, 4000)(&read, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, start));
    EXPECT_EQ(read, 1U);
    ok(QUARRY_RAW(cuCtxGetFlags, 7000)(&read));
    EXPECT_NE(read & CU_CTX_SYNC_MEMOPS, 0U);

    ok(cudaFreeAsync(block, stream.get()));
    EXPECT_EQ(cudaFreeAsync(block, stream.get()), cudaErrorInvalidValue);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrUsedMemCurrent), 0U);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrUsedMemHigh), 100_MiB + 1);
    EXPECT_GT(pool_attribute(cudaMemPoolAttrReservedMemCurrent), 100_MiB);
  });
}

TEST(CudaMallocAsync, CountsIdleMemoryAsFreeOrAsReservedButNeverBoth) {
  under_quarry_run([] {
    const std::size_t at_first = free_memory();
    const auto expect_reserved = [&](std::size_t bytes) {
      EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemCurrent), bytes);
      EXPECT_EQ(free_memory(), at_first - bytes);
    };
    ok(cudaFreeAsync(cuda_malloc_async(1_GiB, nullptr), nullptr));
    EXPECT_EQ(free_memory(), at_first);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemHigh), 1_GiB);
    for (int count = 0; count < 2; ++count)
      EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemCurrent), 0U);
    for (const std::size_t threshold : {0_MiB, 256_MiB, 2_GiB}) {
      set_release_threshold(threshold);
      ok(cudaFreeAsync(cuda_malloc_async(1_GiB, nullptr), nullptr));
      expect_reserved(1_GiB);
      ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
      expect_reserved(std::min(threshold, 1_GiB));
    }
  });
}

TEST(CudaMallocAsync, ResetsEachHighMarkOfTheDefaultPoolToItsPresentValue) {
  under_quarry_run([] {
    cuda_malloc_async(64_MiB, nullptr);
    ok(cudaFreeAsync(cuda_malloc_async(1_GiB, nullptr), nullptr));
    ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    set_pool_attribute(CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrUsedMemHigh), 64_MiB);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemHigh), 1_GiB + 64_MiB);
    set_pool_attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemHigh), 64_MiB);
  });
}

TEST(CudaMallocAsync, IsTrimmedThroughTheDefaultPoolWithNoWait) {
  under_quarry_run([] {
    const RawStream idle = raw_stream();
    const RawStream working = raw_stream();
    char* in_use = cuda_malloc_async(64_MiB, working.get());
    ok(cudaFreeAsync(cuda_malloc_async(1_GiB, idle.get()), idle.get()));
    const Busy busy(working.get());
    write(0, working.get(), {in_use, 64_MiB, 1});
    ok(cudaFreeAsync(in_use, working.get()));
    trim_pool(0);
    EXPECT_EQ(sim::bytes_in_use(0), 64_MiB);
    EXPECT_TRUE(busy.still());
  });
}

TEST(CudaMallocAsync, GivesASpikeBackAtTheNextWaitUnlessTheThresholdKeepsIt) {
  under_quarry_run(KeepFreed::on, [] {
    const auto left_after = [](std::size_t bytes) {
      ok(cudaFreeAsync(cuda_malloc_async(bytes, nullptr), nullptr));
      ok(QUARRY_RAW(cuStreamSynchronize, 2000)(nullptr));
      return sim::bytes_in_use(0);
    };
    EXPECT_GE(left_after(1_GiB), 1_GiB);
    EXPECT_LE(left_after(20_GiB), sim::device_bytes / 16);
    set_release_threshold(UINT64_MAX);
    EXPECT_GE(left_after(20_GiB), 20_GiB);
  });
}

TEST(CudaMallocAsync, GivesASpikeBackThoughItIsFreedBitByBitOrAnotherWaitComesFirst) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    std::vector<char*> blocks(500);
    for (char*& block : blocks) block = cuda_malloc_async(16_MiB, stream.get());
    for (char* block : blocks) ok(cudaFree(block));
    EXPECT_LE(sim::bytes_in_use(0), sim::device_bytes / 16);

    use_and_free(cuda_malloc_async(20_GiB, stream.get()), stream.get());
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(raw_stream().get()));
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(stream.get()));
    EXPECT_LE(sim::bytes_in_use(0), sim::device_bytes / 16);
  });
}

TEST(CudaMallocAsync, GivesASpikeBackOnceTheSmallBlocksThatPinItAreFreed) {
  under_quarry_run([] {
    std::array<std::vector<char*>, 2> large_and_small;
    for (int count = 0; count < 2048; ++count) {
      for (const std::size_t bytes : {1_MiB, 1_MiB - 4_KiB, 4_KiB})
        large_and_small.at(bytes == 4_KiB ? 1 : 0).push_back(cuda_malloc_async(bytes, nullptr));
    }
    for (const std::vector<char*>& blocks : large_and_small) {
      for (char* block : blocks) ok(cudaFreeAsync(block, nullptr));
      ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    }
    EXPECT_LE(sim::bytes_in_use(0), sim::device_bytes / 16);
  });
}

TEST(CudaMallocAsync, KeepsAtLeastWhatATrimIsToKeep) {
  under_quarry_run([] {
    ok(cudaFreeAsync(cuda_malloc_async(8_GiB, nullptr), nullptr));
    for (const std::size_t kept : {5000_MiB, 1000_MiB, 100_MiB, 10_MiB}) {
      trim_pool(kept);
      EXPECT_EQ(sim::bytes_in_use(0), detail::round_up(kept, 64_MiB));
    }
  });
}

TEST(CudaMallocAsync, CountsEachThreadsGrowthOnceAndNoneOfQuarrysOwnApi) {
  under_quarry_run([] {
    std::ignore = Context::for_device(0).allocator()->allocate(1_GiB, Stream::legacy(0));
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([] {
        const RawStream stream = raw_stream();
        for (int count = 0; count < 200; ++count) cuda_malloc_async(16_MiB, stream.get());
      });
    }
    threads.clear();
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemCurrent), 800 * 16_MiB);
  });
}

TEST(CudaMallocAsync, IsTheDriversWhileTheProgramHasARuleOfReuseOff) {
  for (const CUmemPool_attribute rule :
       {CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
        CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES}) {
    under_quarry_run([=] {
      std::vector<char*> blocks;
      for (int is_on : {0, 1, 0}) {
        ok(QUARRY_RAW(cuMemPoolSetAttribute, 11020)(default_pool(), rule, &is_on));
        const std::size_t before = served_stats().live_bytes;
        blocks.push_back(cuda_malloc_async(8_MiB, nullptr));
        EXPECT_EQ(served_stats().live_bytes - before, is_on * 8_MiB);
      }
      EXPECT_EQ(pool_attribute(cudaMemPoolAttrUsedMemCurrent), 24_MiB);
      for (char* block : blocks) use_and_free(block, nullptr);
      EXPECT_EQ(served_stats().live_bytes, 0U);
    });
  }
}

TEST(CudaMallocAsync, StaysUnderALimitThoughARuleOfReuseIsOff) {
  under_quarry_run(
      [] {
        int is_on = 0;
        ok(QUARRY_RAW(cuMemPoolSetAttribute, 11020)(
            default_pool(), CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, &is_on));
        void* block = nullptr;
        EXPECT_EQ(cudaMallocAsync(&block, 2_GiB, nullptr), cudaErrorMemoryAllocation);
      },
      "pool:limit=1GiB");
}

TEST(CudaMallocAsync, NoLongerCountsWhatAShortageOrAResetHasTaken) {
  under_quarry_run([] {
    set_release_threshold(UINT64_MAX);
    use_and_free(cuda_malloc_async(20_GiB, nullptr), nullptr);
    ok(cudaFree(cuda_malloc(20_GiB)));
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemCurrent), 0U);

    cuda_malloc_async(1_GiB, nullptr);
    use_and_free(cuda_malloc_async(8_GiB, nullptr), nullptr);
    ok(cudaDeviceReset());
    cuda_malloc_async(2_GiB, nullptr);
    EXPECT_EQ(pool_attribute(cudaMemPoolAttrReservedMemCurrent), 3_GiB);
  });
}

}  // namespace
}  // namespace quarry::test
