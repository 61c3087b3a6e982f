// What a program has freed is free for other processes, as it is without Quarry.

#include <array>
#include <chrono>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#include <quarry/detail/frameworks.hpp>

#include "harness/eventually.hpp"
#include "platform/preload_link.hpp"
#include "served/program.hpp"

namespace quarry::test {
namespace {

using namespace std::chrono_literals;

constexpr int short_period_ms = 5;

void free_a_plain_block() { ok(cudaFree(cuda_malloc(256_MiB))); }

void free_an_ordered_block() {
  ok(cudaFreeAsync(cuda_malloc_async(256_MiB, nullptr), nullptr));
  ok(QUARRY_RAW(cuStreamSynchronize, 2000)(nullptr));
}

bool holds_little() { return sim::bytes_in_use(0) < 64_MiB; }

void wait_for_some_periods() { std::this_thread::sleep_for(10ms * short_period_ms); }

/// Without it, the simulated runtime has no thread that gives memory back.
void watch_every(int period_ms) { quarry_preload_link.idle_period_ms = period_ms; }

class IdleMemory : public ::testing::TestWithParam<void (*)()> {};

INSTANTIATE_TEST_SUITE_P(, IdleMemory, ::testing::Values(free_a_plain_block, free_an_ordered_block),
                         [](const auto& kind) { return kind.index == 0 ? "plain" : "ordered"; });

TEST_P(IdleMemory, GoesBackWhileAKernelRunsAndACaptureIsOpen) {
  under_quarry_run([] {
    watch_every(10 * short_period_ms);
    const RawStream captured = raw_stream();
    GetParam()();
    cuda_malloc_async(1_KiB, nullptr);
    const Busy busy(nullptr);
    Capture capture(captured.get());
    EXPECT_TRUE(eventually(holds_little));
    capture.end();
    EXPECT_TRUE(busy.still());
  });
}

TEST_P(IdleMemory, GoesBackAgainAfterAReset) {
  under_quarry_run([] {
    watch_every(short_period_ms);
    for (int round = 0; round < 3; ++round) {
      GetParam()();
      EXPECT_TRUE(eventually(holds_little));
      ok(cudaDeviceReset());
    }
  });
}

// No thread is watching, as in a process that is stopped right after its free.
TEST_P(IdleMemory, IsBackAtOnceEvenInALoop) {
  under_quarry_run(KeepFreed::off, [] {
    for (int round = 0; round < 10; ++round) {
      GetParam()();
      EXPECT_TRUE(holds_little());
    }
  });
}

TEST_P(IdleMemory, IsKeptOnlyIfTheUserSaysSo) {
  for (const auto& [setting, is_kept] :
       {std::pair{"1", true}, {" On", true}, {"0", false}, {"false", false}, {"", false}}) {
    under_quarry_run(KeepFreed::off, [&] {
      setenv("QUARRY_KEEP_FREED", setting, 1);
      GetParam()();
      EXPECT_EQ(sim::bytes_in_use(0) >= 256_MiB, is_kept) << setting;
    });
  }
}

TEST_P(IdleMemory, NamesASettingThatItDoesNotKnow) {
  under_quarry_run(
      KeepFreed::off,
      [] {
        setenv("QUARRY_KEEP_FREED", "always", 1);
        GetParam()();
        EXPECT_TRUE(holds_little());
      },
      "", ::testing::HasSubstr("QUARRY_KEEP_FREED must be 0 or 1"));
}

TEST_P(IdleMemory, StaysWithinTheSmallAllowanceHoweverManyBlocksAreFreed) {
  under_quarry_run(KeepFreed::off, [] {
    const bool is_plain = GetParam() == free_a_plain_block;
    for (const std::size_t size : {100_KiB, 3_MiB, 20_MiB, 40_MiB}) {
      std::vector<char*> blocks(400_MiB / size);
      for (char*& block : blocks) {
        block = is_plain ? cuda_malloc(size) : cuda_malloc_async(size, nullptr);
      }
      for (char* block : blocks) ok(is_plain ? cudaFree(block) : cudaFreeAsync(block, nullptr));
      ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
      EXPECT_LT(sim::bytes_in_use(0), 33_MiB) << size;
    }
  });
}

/// Runs `program` with a created stream, and again with the legacy one.
void with_the_small_allowance(void (*program)(cudaStream_t)) {
  for (const bool is_legacy : {false, true}) {
    under_quarry_run(KeepFreed::off, [=] { program(is_legacy ? nullptr : raw_stream().get()); });
  }
}

TEST(IdleMemoryByDefault, GoesBackInTheWaitForTheEventAfterEachOfSeveralQueuedFrees) {
  with_the_small_allowance([](cudaStream_t stream) {
    constexpr std::array sizes{256_MiB, 1_GiB, 128_MiB, 512_MiB};
    std::vector<char*> blocks;
    std::vector<CUevent> events;
    for (const std::size_t size : sizes) blocks.push_back(cuda_malloc_async(size, stream));
    for (char* block : blocks) {
      use_and_free(block, stream);
      events.push_back(recorded_event(stream));
    }
    const Busy busy(stream);
    std::size_t pending = std::reduce(sizes.begin(), sizes.end());
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      ok(QUARRY_RAW(cuEventSynchronize, 2000)(events[index]));
      pending -= sizes.at(index);
      EXPECT_LT(sim::bytes_in_use(0), pending + 64_MiB);
    }
    EXPECT_TRUE(busy.still());
  });
}

TEST(IdleMemoryByDefault, ServesItsOwnStreamFromBehindSeveralEvents) {
  with_the_small_allowance([](cudaStream_t stream) {
    std::size_t events = 0;
    for (int round = 0; round < 50; ++round) {
      const std::array blocks{cuda_malloc_async(128_MiB, stream),
                              cuda_malloc_async(128_MiB, stream),
                              cuda_malloc_async(256_MiB, stream)};
      for (char* block : blocks) {
        use_and_free(block, stream);
        ok(QUARRY_RAW(cuEventDestroy, 4000)(recorded_event(stream)));
      }
      use_and_free(cuda_malloc_async(512_MiB, stream), stream);
      if (round == 5) events = sim::usage().events;
    }
    EXPECT_LT(sim::bytes_in_use(0), 512_MiB + 64_MiB);
    EXPECT_LE(sim::usage().events, events);
  });
}

TEST(IdleOrderedMemory, GoesBackAfterAWaitForAnEventThatFollowsACaptureWithAnother) {
  under_quarry_run([] {
    watch_every(short_period_ms);
    const RawStream stream = raw_stream();
    use_and_free(cuda_malloc_async(1_GiB, stream.get()), stream.get());
    Capture capture(stream.get(), cudaStreamCaptureModeGlobal);
    recorded_event(stream.get());
    capture.end();
    CUevent event = recorded_event(stream.get());
    const Busy busy(stream.get());
    ok(QUARRY_RAW(cuEventSynchronize, 2000)(event));
    EXPECT_TRUE(eventually(holds_little));
    EXPECT_TRUE(busy.still());
  });
}

TEST(IdleMemoryByDefault, IsMappedAgainInNoMoreChunksThanTheDriversPoolTakes) {
  with_the_small_allowance([](cudaStream_t stream) {
    constexpr std::size_t total = 480_MiB;
    for (const std::size_t size : {64_KiB, 1_MiB, 3_MiB, 8_MiB, 20_MiB, 40_MiB}) {
      for (int round = 0; round < 4; ++round) {
        const std::size_t before = sim::calls("cuMemCreate");
        std::vector<char*> blocks(total / size);
        for (char*& block : blocks) block = cuda_malloc_async(size, stream);
        EXPECT_LE(sim::bytes_in_use(0), total + 64_MiB) << size;
        for (char* block : blocks) ok(cudaFreeAsync(block, stream));
        ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
        if (round != 0) {
          EXPECT_LE(sim::calls("cuMemCreate") - before, total / 32_MiB) << size;
        }
      }
    }
  });
}

TEST(IdleMemoryByDefault, IsNotMappedAgainInLargeChunksForAFewSmallBlocks) {
  with_the_small_allowance([](cudaStream_t stream) {
    constexpr std::array sizes{1_MiB, 2_MiB, 8_MiB};
    std::vector<char*> blocks;
    for (const std::size_t size : sizes) {
      for (std::size_t total = 0; total < 128_MiB; total += size)
        blocks.push_back(cuda_malloc_async(size, stream));
    }
    for (char* block : blocks) ok(cudaFreeAsync(block, stream));
    ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    trim_pool(0);
    for (const std::size_t size : sizes) cuda_malloc_async(size, stream);
    EXPECT_LE(sim::bytes_in_use(0), 32_MiB);
  });
}

TEST(IdleMemoryByDefault, SoonStaysForALoopThatHasComeToNeedLittle) {
  with_the_small_allowance([](cudaStream_t stream) {
    const auto chunks_for = [&](std::size_t count) {
      const std::size_t before = sim::calls("cuMemCreate");
      std::vector<char*> blocks{cuda_malloc_async(1_KiB, stream)};
      while (blocks.size() <= count) blocks.push_back(cuda_malloc_async(5_MiB, stream));
      for (char* block : blocks) use_and_free(block, stream);
      ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
      return sim::calls("cuMemCreate") - before;
    };
    cuda_malloc_async(1_GiB, stream);
    for (const std::size_t count : {100, 100, 1, 1}) chunks_for(count);
    for (int round = 0; round < 10; ++round) EXPECT_EQ(chunks_for(1), 0U);
  });
}

TEST(IdleMemoryByDefault, GoesBackWithNoWaitForBlocksThatOnlyAWaitForTheDeviceFrees) {
  with_the_small_allowance([](cudaStream_t stream) {
    const RawStream captured = raw_stream();
    const std::shared_ptr<Allocator> allocator = Context::for_device(0).allocator();
    std::vector<void*> blocks(12);
    for (void*& block : blocks) block = allocator->allocate(100_MiB, captured.get());
    ok(cudaFreeAsync(cuda_malloc_async(200_MiB, stream), stream));
    Capture capture(captured.get(), cudaStreamCaptureModeRelaxed);
    for (void* block : blocks) allocator->deallocate(block, 100_MiB, captured.get());
    capture.end();
    sim::finish_work();
    const Busy busy(captured.get());
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(stream));
    EXPECT_TRUE(busy.still());
  });
}

TEST(IdleMemoryByDefault, IsNotWastedOnSmallerBlocks) {
  with_the_small_allowance([](cudaStream_t) {
    std::vector<char*> blocks(20);
    for (char*& block : blocks) {
      ok(cudaFree(cuda_malloc(32_MiB)));
      block = cuda_malloc(16_MiB);
    }
    EXPECT_LT(sim::bytes_in_use(0), (20 * 16_MiB) + 65_MiB);
    for (char* block : blocks) ok(cudaFree(block));
  });
}

TEST(IdleMemoryByDefault, GoesBackInTheWaitForItsOwnStreamAfterOneForAnother) {
  with_the_small_allowance([](cudaStream_t stream) {
    char* block = cuda_malloc_async(256_MiB, stream);
    write(0, stream, {block, 1_KiB, 1});
    ok(cudaFreeAsync(block, stream));
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(raw_stream().get()));
    EXPECT_FALSE(holds_little());
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(stream));
    EXPECT_TRUE(holds_little());
  });
}

TEST(IdleMemoryByDefault, StillServesALoopOfSmallBlocks) {
  under_quarry_run(KeepFreed::off, [] {
    const auto driver_calls_after_a_round = [] {
      ok(cudaFree(cuda_malloc(16_MiB)));
      ok(cudaFreeAsync(cuda_malloc_async(16_MiB, nullptr), nullptr));
      ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
      return sim::calls("cuMemAlloc") + sim::calls("cuMemCreate");
    };
    const std::size_t at_first = driver_calls_after_a_round();
    for (int round = 0; round < 10; ++round) EXPECT_EQ(driver_calls_after_a_round(), at_first);
  });
}

TEST(IdleOrderedMemory, StaysAsLongAsItWouldNatively) {
  under_quarry_run([] {
    watch_every(short_period_ms);
    const auto held_later = [] {
      wait_for_some_periods();
      return sim::bytes_in_use(0);
    };
    free_an_ordered_block();
    ok(cudaFreeAsync(cuda_malloc_async(256_MiB, nullptr), nullptr));
    sim::finish_work();
    EXPECT_GE(held_later(), 256_MiB);  // The program has not waited since.
    set_release_threshold(1_GiB);
    free_an_ordered_block();
    EXPECT_GE(held_later(), 256_MiB);
    set_release_threshold(0);
    ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    EXPECT_TRUE(eventually(holds_little));
  });
}

/// Runs `program` and then waits for the device, after which its memory must go back.
void expect_all_back_after(void (*program)()) {
  under_quarry_run([=] {
    watch_every(short_period_ms);
    program();
    ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    EXPECT_TRUE(eventually(holds_little));
  });
}

TEST(IdleOrderedMemory, GoesBackFromManyStreamsThatEachHadLittle) {
  expect_all_back_after([] {
    for (int count = 0; count < 32; ++count) {
      cudaStream_t stream = raw_stream().release();
      char* block = cuda_malloc_async(30_MiB, stream);
      write(0, stream, {block, 1_KiB, 1});
      if (count != 31) ok(cudaFreeAsync(block, stream));  // So the live bytes end at their peak.
    }
    EXPECT_GE(sim::bytes_in_use(0), 32 * 30_MiB);
  });
}

TEST(IdleOrderedMemory, GoesBackOnceTheLastBlocksInItAreFreed) {
  expect_all_back_after([] {
    std::vector<char*> survivors;
    std::vector<char*> others;
    for (int count = 0; count < 4096; ++count) {
      (count % 32 == 0 ? survivors : others).push_back(cuda_malloc_async(64_KiB, nullptr));
    }
    for (char* block : others) ok(cudaFreeAsync(block, nullptr));
    ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    wait_for_some_periods();
    EXPECT_GE(sim::bytes_in_use(0), 256_MiB);
    for (char* block : survivors) ok(cudaFreeAsync(block, nullptr));
  });
}

TEST(IdleOrderedMemory, StaysWhileALoopUsesItHoweverMuchLiesInGaps) {
  under_quarry_run(KeepFreed::on, [] {
    std::vector<char*> blocks(12'000);
    for (char*& block : blocks) block = cuda_malloc_async(256_KiB, nullptr);
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      if (index % 4 != 0) ok(cudaFreeAsync(blocks[index], nullptr));
    }
    free_an_ordered_block();
    const std::size_t chunks = sim::calls("cuMemCreate");
    for (int round = 0; round < 10; ++round) free_an_ordered_block();
    EXPECT_EQ(sim::calls("cuMemCreate"), chunks);
  });
}

TEST(IdleOrderedMemory, GoesBackBesideBlocksFromBeforeAReset) {
  under_quarry_run([] {
    watch_every(short_period_ms);
    cuda_malloc_async(1_GiB, nullptr);
    ok(cudaDeviceReset());
    free_an_ordered_block();
    EXPECT_TRUE(eventually([] { return sim::bytes_in_use(0) < 1_GiB + 64_MiB; }));
  });
}

TEST(IdleOrderedMemory, GoesBackFromEachBlockFromBeforeAResetAndNoFreeWaits) {
  under_quarry_run([] {
    const std::array blocks{cuda_malloc_async(1_GiB, nullptr), cuda_malloc_async(1_GiB, nullptr)};
    ok(cudaDeviceReset());
    ok(cudaFree(cuda_malloc(1)));
    const RawStream stream = raw_stream();
    const Busy busy(raw_stream().release());
    ok(cudaFree(blocks[0]));
    EXPECT_LT(sim::bytes_in_use(0), 1_GiB + 64_MiB);
    use_and_free(blocks[1], stream.get());
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(stream.get()));
    EXPECT_TRUE(holds_little());
    EXPECT_TRUE(busy.still());
  });
}

TEST(IdleOrderedMemory, GoesBackAfterACaptureOnItsStream) {
  expect_all_back_after([] {
    static const std::array streams{raw_stream(), raw_stream()};
    ok(cudaFreeAsync(cuda_malloc_async(1_GiB, streams[0].get()), streams[0].get()));
    Capture capture(streams[0].get(), cudaStreamCaptureModeRelaxed);
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(streams[1].get()));
    wait_for_some_periods();
    capture.end();
  });
}

TEST(IdleOrderedMemory, GoesBackWhileAnotherGpuIsCurrent) {
  expect_all_back_after([] {
    static const RawStream stream = raw_stream();
    ok(cudaFreeAsync(cuda_malloc_async(8_GiB, stream.get()), stream.get()));
    ok(cudaSetDevice(1));
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(stream.get()));
  });
}

TEST(IdleOrderedMemory, IsLeftAloneByAnotherGpusThreadWhileItsOwnIsReset) {
  under_quarry_run([] {
    cudaStream_t stream = raw_stream().release();
    ok(cudaFreeAsync(cuda_malloc_async(1_GiB, stream), stream));
    bool has_run = false;
    const auto use_another_gpu = [&] {
      ok(cudaSetDevice(1));
      const std::size_t before = sim::calls("cuMemPoolGetAttribute");
      ok(QUARRY_RAW(cuEventSynchronize, 2000)(recorded_event(nullptr)));
      EXPECT_EQ(sim::calls("cuMemPoolGetAttribute"), before);
      has_run = true;
    };
    sim::around_next_call(
        "cuDevicePrimaryCtxReset", [&] { std::thread(use_another_gpu).join(); }, [] {});
    ok(QUARRY_RAW(cuDevicePrimaryCtxReset, 11000)(0));
    EXPECT_TRUE(has_run);
  });
}

TEST(IdleOrderedMemory, GoesBackWithoutWhatQuarrysOwnApiHasReservedOrCached) {
  under_quarry_run(
      [] {
        watch_every(short_period_ms);
        const Context context = Context::for_device(0);
        for (const std::size_t kept : {1_GiB, 2_GiB}) {
          std::ignore = context.allocate<char>(kept);
          free_an_ordered_block();
          wait_for_some_periods();
          EXPECT_GE(sim::bytes_in_use(0), kept);
        }
        const std::size_t before = sim::bytes_in_use(0);
        ok(cudaFreeAsync(cuda_malloc_async(3_GiB, nullptr), nullptr));
        ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
        EXPECT_TRUE(eventually([&] { return sim::bytes_in_use(0) <= before; }));
        EXPECT_GE(sim::bytes_in_use(0), before - 64_MiB);
      },
      "pool:initial=1GiB");
}

TEST(IdlePlainMemory, GoesBackFromPagesThatHaveLiveBlocksToo) {
  under_quarry_run(KeepFreed::off, [] {
    watch_every(short_period_ms);
    std::vector<char*> blocks(512_MiB / 64_KiB);
    for (char*& block : blocks) block = cuda_malloc(64_KiB);
    std::size_t freed = 0;
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      if (index % 16 == 0) continue;
      ok(cudaFree(blocks[index]));
      ++freed;
    }
    const auto kept = [&] {
      return freed - sim::calls("cuMemFree") - sim::calls("cuMemFreeAsync");
    };
    EXPECT_LE(kept() * 64_KiB, 32_MiB);
    EXPECT_TRUE(eventually([&] { return kept() == 0; }));
  });
}

TEST(IdlePlainMemory, ServesACallThatFailedJustBeforeItWentBack) {
  under_quarry_run(KeepFreed::on, [] {
    watch_every(20 * short_period_ms);
    ok(cudaFree(cuda_malloc(1_GiB)));
    sim::leave_free(0, 100_MiB);
    sim::around_next_call("cuMemCreate", [] {}, [] { EXPECT_TRUE(eventually(holds_little)); });
    EXPECT_EQ(create_a_chunk(0), cudaSuccess);
  });
}

TEST(IdlePlainMemory, ServesACallForAnotherGpu) {
  under_quarry_run([] {
    ok(cudaSetDevice(1));
    ok(cudaFree(cuda_malloc(16_MiB)));
    sim::leave_free(1, 1_GiB - 8_MiB);
    ok(cudaSetDevice(0));
    EXPECT_EQ(create_a_chunk(1), cudaSuccess);
  });
}

TEST(IdleOrderedMemory, GoesBackWithoutWhatPyTorchHasCached) {
  under_quarry_run([] {
    watch_every(short_period_ms);
    const auto pool = Context::for_device(0).allocator();
    const Stream of_pytorch = detail::framework_stream(detail::Framework::pytorch, 0, nullptr,
                                                       detail::StreamLifetime::outlives_its_blocks);
    pool->deallocate(pool->allocate(128_MiB, of_pytorch), 128_MiB, of_pytorch);
    free_an_ordered_block();
    EXPECT_TRUE(eventually([] { return sim::bytes_in_use(0) < 256_MiB; }));
    const std::size_t chunks = sim::calls("cuMemCreate");
    pool->deallocate(pool->allocate(128_MiB, of_pytorch), 128_MiB, of_pytorch);
    EXPECT_EQ(sim::calls("cuMemCreate"), chunks);
  });
}

}  // namespace
}  // namespace quarry::test
