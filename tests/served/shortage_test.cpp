// On a full GPU, a call that would not wait without Quarry does not wait for Quarry's cache.

#include <array>
#include <functional>
#include <random>
#include <thread>
#include <vector>

#include "served/program.hpp"

namespace quarry::test {
namespace {

/// Asks for 1 GiB. If the request is ordered on the stream, it waits for that.
using Ask = cudaError_t (*)(cudaStream_t);

cudaError_t ask_plainly(cudaStream_t /*stream*/) {
  void* block = nullptr;
  return cudaMalloc(&block, 1_GiB);
}

cudaError_t ask_in_order(cudaStream_t stream) {
  void* block = nullptr;
  const cudaError_t status = cudaMallocAsync(&block, 1_GiB, stream);
  if (status == cudaSuccess) write(0, stream, {block, 1_GiB, 2});
  ok(cudaStreamSynchronize(stream));
  return status;
}

cudaError_t ask_the_driver(cudaStream_t /*stream*/) { return create_a_chunk(0); }

/// Has `working` stay busy, behind the free of a small block, while a request is made.
void expect_no_wait(Ask ask, cudaStream_t working, cudaError_t status = cudaSuccess) {
  const RawStream asking = raw_stream();
  char* small = cuda_malloc_async(8_MiB, working);
  const Busy busy(working);
  use_and_free(small, working);
  sim::leave_free(0, 100_MiB);
  EXPECT_EQ(ask(asking.get()), status);
  EXPECT_TRUE(busy.still());
}

class FullGpu : public ::testing::TestWithParam<Ask> {};

constexpr std::array ask_names{"plain", "ordered", "passed_on"};
INSTANTIATE_TEST_SUITE_P(, FullGpu, ::testing::Values(ask_plainly, ask_in_order, ask_the_driver),
                         [](const auto& kind) { return ask_names.at(kind.index); });

TEST_P(FullGpu, TakesWhatCudaFreeHasLeftWithNoWait) {
  under_quarry_run(KeepFreed::on, [] {
    for (char* block : {cuda_malloc(600_MiB), cuda_malloc(600_MiB)}) ok(cudaFree(block));
    EXPECT_GE(sim::bytes_in_use(0), 1200_MiB);
    expect_no_wait(GetParam(), raw_stream().get());
  });
}

TEST_P(FullGpu, TakesWhatAFinishedFreeHasLeftWithNoWaitForItsStreamsLaterWork) {
  for (const std::size_t size : {1_MiB, 1200_MiB}) {
    for (const bool is_legacy : {false, true}) {
      for (const char* spec : {"", "pool:limit=16GiB"}) {
        under_quarry_run(
            [=] {
              set_release_threshold(UINT64_MAX);
              cudaStream_t working = is_legacy ? nullptr : raw_stream().release();
              std::vector<char*> blocks(1200_MiB / size);
              for (char*& block : blocks) block = cuda_malloc_async(size, working);
              for (char* block : blocks) use_and_free(block, working);
              sim::finish_work();
              expect_no_wait(GetParam(), working);
            },
            spec);
      }
    }
  }
}

TEST_P(FullGpu, TakesABlockFromBeforeAResetWhoseFreeIsPending) {
  under_quarry_run([] {
    char* block = cuda_malloc_async(1_GiB, nullptr);
    ok(cudaDeviceReset());
    const RawStream stream = raw_stream();
    ok(cudaFreeAsync(cuda_malloc_async(1, stream.get()), stream.get()));
    use_and_free(block, stream.get());
    sim::leave_free(0, 10_MiB);
    EXPECT_EQ(GetParam()(stream.get()), cudaSuccess);
  });
}

TEST_P(FullGpu, WaitsForMemoryThatIsStillInUseRatherThanRefuse) {
  under_quarry_run([] {
    const RawStream working = raw_stream();
    const RawStream asking = raw_stream();
    use_and_free(cuda_malloc_async(1_GiB, working.get()), working.get());
    sim::leave_free(0, 10_MiB);
    EXPECT_EQ(GetParam()(asking.get()), cudaSuccess);
  });
}

TEST_P(FullGpu, IsNotRefusedWhatTheCacheAndAnEvictionMakeRoomForTogether) {
  under_quarry_run([] {
    const RawStream working = raw_stream();
    const RawStream asking = raw_stream();
    use_and_free(cuda_malloc_async(600_MiB, working.get()), working.get());
    sim::leave_free(0, 600_MiB);
    sim::set_evictable(0, 600_MiB);
    EXPECT_EQ(GetParam()(asking.get()), cudaSuccess);
  });
}

TEST_P(FullGpu, IsNotRefusedWhatAnEvictionMakesRoomForAfterAnEarlierRefusal) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    std::vector<char*> blocks(3000);
    for (char*& block : blocks) block = cuda_malloc_async(1_MiB, stream.get());
    for (std::size_t index = 0; index < blocks.size(); index += 2)
      ok(cudaFreeAsync(blocks[index], stream.get()));  // The gaps are larger than the request.
    sim::leave_free(0, 10_MiB);
    EXPECT_EQ(ask_in_order(stream.get()), cudaErrorMemoryAllocation);
    sim::leave_free(0, 2_GiB);
    sim::set_evictable(0, 2_GiB);
    EXPECT_EQ(GetParam()(stream.get()), cudaSuccess);
  });
}

TEST(NearlyFullGpu, GivesUpItsCacheForACallMadeWhileAnotherIsCurrent) {
  under_quarry_run(KeepFreed::on, [] {
    for (const int device : {1, 0}) {
      ok(cudaSetDevice(device));
      ok(cudaFree(cuda_malloc(1200_MiB)));
    }
    sim::leave_free(1, 10_MiB);
    EXPECT_EQ(create_a_chunk(1), cudaSuccess);
  });
}

TEST(NearlyFullGpu, ServesATrainersLoopHoweverManyEventsItRecords) {
  under_quarry_run([] {
    set_release_threshold(UINT64_MAX);
    const RawStream stream = raw_stream();
    std::mt19937 random(1);
    std::vector<std::size_t> sizes(24);
    for (std::size_t& size : sizes) size = 1_MiB + (random() % 120_MiB);
    const auto step = [&] {
      const Busy busy(stream.get());
      std::vector<char*> kept;
      for (const std::size_t size : sizes) {
        kept.push_back(cuda_malloc_async(size, stream.get()));
        use_and_free(cuda_malloc_async(size / 2, stream.get()), stream.get());
      }
      for (const std::size_t size : sizes) {
        char* gradient = cuda_malloc_async(size, stream.get());
        use_and_free(kept.back(), stream.get());
        kept.pop_back();
        use_and_free(gradient, stream.get());
        ok(QUARRY_RAW(cuEventDestroy, 4000)(recorded_event(stream.get())));
      }
    };
    for (int count = 0; count < 10; ++count) step();
    sim::leave_free(0, 0);
    const std::size_t maps = sim::calls("cuMemMap");
    const std::size_t events = sim::calls("cuEventCreate");
    for (int count = 0; count < 50; ++count) step();
    EXPECT_EQ(sim::calls("cuMemMap"), maps);
    EXPECT_EQ(sim::calls("cuEventCreate") - events, 50 * sizes.size());  // The test's own.
  });
}

TEST(NearlyFullGpu, PassesABlockBetweenTwoStreamsWithNoNewChunk) {
  under_quarry_run([] {
    const std::array streams{raw_stream(), raw_stream()};
    sim::leave_free(0, 1500_MiB);
    std::size_t chunks = 0;
    for (int round = 0; round < 4; ++round) {
      chunks = sim::calls("cuMemCreate");
      for (const RawStream& each : streams)
        use_and_free(cuda_malloc_async(1_GiB, each.get()), each.get());
    }
    EXPECT_EQ(sim::calls("cuMemCreate"), chunks);
  });
}

TEST(NearlyFullGpu, ServesARequestThoughAnotherThreadFillsTheCacheBetweenItsTries) {
  under_quarry_run(KeepFreed::on, [] {
    const auto fill_cache = [] { std::thread([] { ok(cudaFree(cuda_malloc(400_MiB))); }).join(); };
    int rounds = 0;
    std::function<void()> before_each_try = [&] {
      fill_cache();
      if (++rounds == 6) return;
      sim::around_next_call("cuStreamSynchronize", [] {}, before_each_try);
    };
    sim::leave_free(0, 1200_MiB);
    ok(cudaFree(cuda_malloc(400_MiB)));
    before_each_try();
    EXPECT_EQ(ask_plainly(nullptr), cudaSuccess);
    EXPECT_EQ(rounds, 6);
  });
}

TEST(NearlyFullGpu, ServesARequestThoughAnotherThreadFreesInOrderDuringEachOfItsTrims) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    const auto fill_pool = [&] {
      use_and_free(cuda_malloc_async(400_MiB, stream.get()), stream.get());
    };
    int rounds = 0;
    std::function<void()> after_each_wait = [&] {
      std::thread(fill_pool).join();
      if (++rounds < 8) sim::around_next_call("cuEventSynchronize", [] {}, after_each_wait);
    };
    sim::leave_free(0, 1200_MiB);
    after_each_wait();
    EXPECT_EQ(ask_plainly(nullptr), cudaSuccess);
    EXPECT_EQ(rounds, 8);
  });
}

TEST(HopelessRequest, WaitsForNoOtherGpuIfItsOwnHadACache) {
  under_quarry_run(KeepFreed::on, [] {
    ok(cudaSetDevice(1));
    const RawStream stream = raw_stream();
    char* block = cuda_malloc_async(200_MiB, stream.get());
    const Busy busy(stream.get());
    ok(cudaFreeAsync(block, stream.get()));
    ok(cudaSetDevice(0));
    ok(cudaFree(cuda_malloc(200_MiB)));
    sim::leave_free(0, 10_MiB);
    EXPECT_EQ(create_a_chunk(0), cudaErrorMemoryAllocation);
    EXPECT_TRUE(busy.still());
  });
}

TEST(HopelessRequest, IsRefusedWithNoWait) {
  for (const Ask ask : {ask_plainly, ask_in_order}) {
    under_quarry_run([=] { expect_no_wait(ask, raw_stream().get(), cudaErrorMemoryAllocation); });
  }
}

TEST(HopelessRequest, IsMadeAgainIfTheHandlerSaysSo) {
  for (const Ask ask : {ask_plainly, ask_in_order}) {
    under_quarry_run([=] {
      Context::for_device(0).allocator()->set_out_of_memory_handler([](std::size_t /*bytes*/) {
        sim::leave_free(0, 2_GiB);
        return true;
      });
      expect_no_wait(ask, raw_stream().get());
    });
  }
}

}  // namespace
}  // namespace quarry::test
