// The part of a busy stream's free memory that its work has finished with goes to others, and no
// other part does. The simulator fails a test that reuses or unmaps memory too early.

#include <array>
#include <deque>
#include <functional>
#include <random>
#include <thread>
#include <vector>

#include "served/program.hpp"

namespace quarry::test {
namespace {

/// Streams that allocate, free, trim and wait for each other at random, while the GPU gets through
/// their work in bursts.
class RandomStreams {
 public:
  RandomStreams(std::uint32_t seed, std::size_t largest) : random_(seed), largest_(largest) {}

  void step() {
    const std::size_t index = random_() % streams_.size();
    cudaStream_t stream = streams_.at(index);
    const auto choice = random_() % 72;
    if (choice < 24) return allocate(stream, live_.at(index));
    if (choice < 48) return free(stream, live_.at(index));
    if (choice < 56) return allocate_and_drop(stream);
    if (choice < 59) return trim_pool(0);
    if (choice < 62 || choice >= 69) return events_.push_back(recorded_event(stream));
    if (events_.empty()) return;
    if (choice >= 64) return wait_for_event(stream, events_[random_() % events_.size()]);
    // An early event, so that later work is left.
    ok(QUARRY_RAW(cuEventSynchronize, 2000)(events_.front()));
    ok(QUARRY_RAW(cuEventDestroy, 4000)(events_.front()));
    events_.erase(events_.begin());
  }

 private:
  /// Null if there is no memory.
  Pattern new_block(cudaStream_t stream) {
    const std::size_t bytes = 4 * (1 + (random_() % ((largest_ / 4) >> (random_() % 4))));
    void* pointer = nullptr;
    if (cudaMallocAsync(&pointer, bytes, stream) == cudaSuccess) return {pointer, bytes, ++count_};
    EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
    return {};
  }

  void allocate(cudaStream_t stream, std::vector<Pattern>& live) {
    const Pattern block = live.size() < 4 ? new_block(stream) : Pattern{};
    if (block.pointer == nullptr) return;
    write(0, stream, block);
    live.push_back(block);
  }

  void free(cudaStream_t stream, std::vector<Pattern>& live) {
    if (live.empty()) return;
    std::swap(live[random_() % live.size()], live.back());
    check(0, stream, live.back());
    ok(cudaFreeAsync(live.back().pointer, stream));
    live.pop_back();
  }

  void allocate_and_drop(cudaStream_t stream) { ok(cudaFree(new_block(stream).pointer)); }

  std::mt19937 random_;
  const std::size_t largest_;
  std::uint32_t count_ = 0;
  std::array<RawStream, 2> created_{raw_stream(), raw_stream(cudaStreamDefault)};
  std::array<cudaStream_t, 3> streams_{created_[0].get(), created_[1].get(), cudaStreamLegacy};
  std::array<std::vector<Pattern>, 3> live_;
  std::vector<CUevent> events_;
};

TEST(PendingFrees, KeepEachBlockSafeThroughRemapsShortagesAndTrims) {
  for (std::uint32_t seed = 0; seed < 4; ++seed) {
    for (const std::size_t largest : {24_MiB, 400_MiB}) {
      under_quarry_run([=] {
        RandomStreams program(seed, largest);
        ok(cudaFreeAsync(cuda_malloc_async(1, nullptr), nullptr));
        if (seed % 2 == 0) sim::leave_free(0, 4 * largest);
        for (int step = 0; step < 1500; ++step) program.step();
        EXPECT_EQ(mismatches(0), 0U);
      });
    }
  }
}

TEST(PendingFrees, CostASmallLoopNoEventAndALargeOneNoNewEvent) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    const Busy busy(stream.get());
    const auto calls_in_loop = [&](const char* function, std::size_t bytes) {
      std::size_t before = 0;
      for (int round = 0; round < 100; ++round) {
        if (round == 10) before = sim::calls(function);
        ok(cudaFreeAsync(cuda_malloc_async(bytes, stream.get()), stream.get()));
      }
      return sim::calls(function) - before;
    };
    EXPECT_EQ(calls_in_loop("cuEventRecord", 20_MiB), 0U);
    EXPECT_EQ(calls_in_loop("cuEventCreate", 200_MiB), 0U);
  });
}

TEST(PendingFrees, PutNoIdleBlockingStreamBehindTheLegacyOne) {
  under_quarry_run([] {
    const RawStream blocking = raw_stream(cudaStreamDefault);
    use_and_free(cuda_malloc_async(1_MiB, blocking.get()), blocking.get());
    char* block = cuda_malloc_async(1_MiB, blocking.get());
    sim::finish_work();
    const Busy busy(nullptr);
    ok(cudaFree(block));
    EXPECT_EQ(cudaStreamQuery(blocking.get()), cudaSuccess);
  });
}

/// Has a blocking stream at work on a freed block, and the legacy one on later work, during `call`.
void expect_no_order_from(const std::function<void(char* unused)>& call) {
  under_quarry_run([&] {
    const RawStream blocking = raw_stream(cudaStreamDefault);
    use_and_free(cuda_malloc_async(20_MiB, blocking.get()), blocking.get());
    char* unused = cuda_malloc_async(1_MiB, blocking.get());
    use_and_free(unused, blocking.get());
    unused = cuda_malloc_async(1_MiB, blocking.get());
    const Busy busy(nullptr);
    call(unused);
    ok(cudaStreamSynchronize(blocking.get()));
    EXPECT_TRUE(busy.still());
  });
}

TEST(PendingFrees, PutNoBusyBlockingStreamBehindTheLegacyOne) {
  expect_no_order_from([](char* unused) { ok(cudaFree(unused)); });
  expect_no_order_from([](char* /*unused*/) { trim_pool(0); });
  expect_no_order_from([](char* /*unused*/) { Context::for_device(0).allocator()->trim(); });
  expect_no_order_from([](char* /*unused*/) {
    const RawStream other = raw_stream();
    for (int count = 0; count < 8; ++count) cuda_malloc_async(20_MiB, other.get());
  });
}

TEST(PendingFrees, PutNoBlockingStreamBehindTheLegacyOneWhenItsOwnRequestMovesChunks) {
  under_quarry_run([] {
    const RawStream blocking = raw_stream(cudaStreamDefault);
    char* small = cuda_malloc_async(1_MiB, blocking.get());
    std::vector<char*> blocks(32);
    for (char*& block : blocks) block = cuda_malloc_async(64_MiB, blocking.get());
    for (std::size_t index = 0; index < blocks.size(); index += 2)
      use_and_free(blocks[index], blocking.get());
    use_and_free(small, blocking.get());
    const Busy busy(nullptr);
    cuda_malloc_async(9_GiB, blocking.get());  // Too large for an alias of the free chunks.
    EXPECT_GT(served_stats().moved_bytes, 0U);
    ok(cudaStreamSynchronize(blocking.get()));
    EXPECT_TRUE(busy.still());
  });
}

TEST(PendingFrees, KeepTheirFenceIfABlockingStreamMakesThemDuringATrim) {
  under_quarry_run([] {
    const RawStream awaited = raw_stream();
    const RawStream blocking = raw_stream(cudaStreamDefault);
    char* block = cuda_malloc_async(20_MiB, blocking.get());
    use_and_free(cuda_malloc_async(64_MiB, awaited.get()), awaited.get());
    sim::around_next_call(
        "cuEventSynchronize", [] {},
        [&] { std::thread([&] { use_and_free(block, blocking.get()); }).join(); });
    Context::for_device(0).allocator()->trim();
    EXPECT_EQ(served_stats().live_bytes, 0U);
    const Busy busy(blocking.get());
    trim_pool(0);
    EXPECT_GE(sim::bytes_in_use(0), 20_MiB);
  });
}

TEST(PendingFrees, LetABlockingStreamThatIsNeverIdleGiveUpWhatItFreesForAnother) {
  under_quarry_run([] {
    set_release_threshold(UINT64_MAX);
    const RawStream producer = raw_stream();
    const RawStream consumer = raw_stream(cudaStreamDefault);
    for (int round = 0; round < 4000; ++round) {
      if (round % 8 == 0) cuda_malloc_async(1_KiB, producer.get());  // These pin every chunk.
      ok(cudaFreeAsync(cuda_malloc_async(128_KiB, producer.get()), consumer.get()));
      sim::finish_work();
      ok(sim::launch(consumer.get()));
    }
    EXPECT_LE(sim::bytes_in_use(0), 64_MiB);
  });
}

TEST(PendingFrees, KeepLittleBehindLaterWorkHoweverManyStreamsThereAre) {
  under_quarry_run([] {
    set_release_threshold(UINT64_MAX);
    std::vector<RawStream> streams;
    std::vector<char*> blocks;
    for (int count = 0; count < 32; ++count)
      blocks.push_back(cuda_malloc_async(16_MiB, streams.emplace_back(raw_stream()).get()));
    for (std::size_t index = 0; index < blocks.size(); ++index)
      use_and_free(blocks[index], streams[index].get());
    sim::finish_work();
    for (const RawStream& stream : streams) ok(sim::launch(stream.get()));
    trim_pool(0);
    EXPECT_LE(sim::bytes_in_use(0), 32_MiB);
  });
}

TEST(PendingFrees, KeepLittleBehindLaterWorkHoweverManyChunksTheyLieIn) {
  for (const std::size_t size : {1_MiB, 8_MiB}) {
    under_quarry_run(KeepFreed::off, [=] {
      const RawStream stream = raw_stream();
      // The later blocks go into its chunks, if they are of its class.
      ok(cudaFreeAsync(cuda_malloc_async(1_GiB, stream.get()), stream.get()));
      std::vector<char*> blocks(1_GiB / size);
      for (char*& block : blocks) block = cuda_malloc_async(size, stream.get());
      const std::size_t spacing = blocks.size() / 4;
      for (std::size_t index = 0; index < blocks.size(); ++index) {
        if (index % spacing != spacing - 1) use_and_free(blocks[index], stream.get());
      }
      ok(QUARRY_RAW(cuStreamSynchronize, 2000)(stream.get()));
      for (std::size_t index = spacing - 1; index < blocks.size(); index += spacing)
        use_and_free(blocks[index], stream.get());
      CUevent event = recorded_event(stream.get());
      const Busy busy(stream.get());
      ok(QUARRY_RAW(cuEventSynchronize, 2000)(event));
      EXPECT_LE(sim::bytes_in_use(0), 64_MiB) << size;
    });
  }
}

TEST(PendingFrees, KeepLittleBehindLaterWorkThoughEachStreamIsWaitedForInTurn) {
  under_quarry_run(KeepFreed::off, [] {
    std::vector<RawStream> streams;
    std::vector<char*> blocks;
    for (int count = 0; count < 32; ++count)
      blocks.push_back(cuda_malloc_async(32_MiB, streams.emplace_back(raw_stream()).get()));
    std::deque<Busy> later_work;
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      use_and_free(blocks[index], streams[index].get());
      CUevent event = recorded_event(streams[index].get());
      later_work.emplace_back(streams[index].get());
      ok(QUARRY_RAW(cuEventSynchronize, 2000)(event));
    }
    EXPECT_LE(sim::bytes_in_use(0), 64_MiB);
  });
}

TEST(PendingFrees, MakeNoStreamWaitForTheIdleBlocksInTheirChunk) {
  for (const bool is_ordered : {false, true}) {
    under_quarry_run([=] {
      const RawStream working = raw_stream();
      const RawStream asking = raw_stream();
      std::vector<char*> blocks(8);
      ok(cudaFreeAsync(cuda_malloc_async(64_MiB, working.get()), working.get()));
      for (char*& block : blocks) block = cuda_malloc_async(8_MiB, working.get());
      if (is_ordered) use_and_free(blocks[0], working.get());
      ok(cudaStreamSynchronize(working.get()));
      sim::leave_free(0, 0);
      const Busy busy(working.get());
      use_and_free(blocks[2], working.get());
      if (!is_ordered) ok(cudaFree(blocks[0]));
      write(0, asking.get(), {cuda_malloc_async(8_MiB, asking.get()), 8_MiB, 2});
      ok(cudaStreamSynchronize(asking.get()));
      EXPECT_TRUE(busy.still());
    });
  }
}

TEST(PendingFrees, CostSmallLoopsOnSeveralStreamsNoEvent) {
  under_quarry_run([] {
    const std::array streams{raw_stream(), raw_stream(), raw_stream(), raw_stream()};
    for (int count = 0; count < 40; ++count) cuda_malloc_async(1_MiB, streams[0].get());
    std::size_t before = 0;
    for (int round = 0; round < 3000; ++round) {
      if (round == 10) sim::finish_work();  // They fenced each other's frees while the pool grew.
      if (round == 2000) before = sim::calls("cuEventRecord");
      for (const RawStream& stream : streams) {
        for (const std::size_t size : {1_KiB, 2_MiB})
          ok(cudaFreeAsync(cuda_malloc_async(size, stream.get()), stream.get()));
      }
    }
    EXPECT_EQ(sim::calls("cuEventRecord"), before);
  });
}

TEST(PendingFrees, KeepNoChunkThatTheirStreamAndAnotherHaveEachFinishedWithAPartOf) {
  for (const std::size_t size : {256_KiB, 8_MiB}) {
    under_quarry_run(KeepFreed::off, [=] {
      const std::array streams{raw_stream(), raw_stream()};
      cudaStream_t working = streams[0].get();
      char* last = cuda_malloc_async(64_MiB, working);
      std::vector<char*> blocks(1_GiB / size);
      for (char*& block : blocks) block = cuda_malloc_async(size, working);
      for (std::size_t index = 0; index < blocks.size(); ++index)
        use_and_free(blocks[index], streams.at(index % 2).get());
      sim::finish_work();
      const Busy busy(working);
      use_and_free(last, working);
      ok(QUARRY_RAW(cuStreamSynchronize, 2000)(streams[1].get()));
      EXPECT_LE(sim::bytes_in_use(0), 64_MiB + 64_MiB) << size;
      EXPECT_TRUE(busy.still());
    });
  }
}

TEST(PendingFrees, OfAnIdleStreamDoNotCostAnotherAnEventForLong) {
  for (const bool is_legacy : {false, true}) {
    under_quarry_run([=] {
      cudaStream_t quiet = is_legacy ? nullptr : raw_stream().release();
      const RawStream looping = raw_stream();
      cuda_malloc_async(1_KiB, looping.get());
      ok(cudaFreeAsync(cuda_malloc_async(32_MiB, quiet), quiet));
      for (int round = 0; round < 10'000; ++round)
        ok(cudaFreeAsync(cuda_malloc_async(1_KiB, looping.get()), looping.get()));
      EXPECT_LT(sim::calls("cuEventRecord"), 2000U);
    });
  }
}

TEST(PendingFrees, KeepOnlyTheirOwnChunksOfALargeBlockThatCudaFreeIsGiven) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    char* other = cuda_malloc_async(256_MiB, stream.get());
    use_and_free(cuda_malloc_async(8_MiB, stream.get()), stream.get());
    char* large = cuda_malloc_async(8_GiB, stream.get());
    const Busy busy(stream.get());
    use_and_free(other, stream.get());
    trim_pool(0);
    ok(cudaFree(large));
    trim_pool(0);
    EXPECT_LT(sim::bytes_in_use(0), 512_MiB);
  });
}

TEST(PendingFrees, KeepOnlyTheChunksThatHaveMovedOfAnUnusedBlock) {
  under_quarry_run(KeepFreed::off, [] {
    const RawStream stream = raw_stream();
    char* moved = cuda_malloc_async(38_MiB, stream.get());
    const RawStream other = raw_stream();
    char* elsewhere = cuda_malloc_async(1288_MiB, other.get());
    use_and_free(moved, stream.get());
    use_and_free(elsewhere, other.get());
    char* unused = cuda_malloc_async(8_GiB, stream.get());
    ASSERT_GT(served_stats().moved_bytes, 0U);
    ok(cudaFree(unused));
    EXPECT_LE(sim::bytes_in_use(0), 38_MiB + 1288_MiB + 64_MiB);
  });
}

TEST(PendingFrees, KeepNoChunkThatWasIdleWhenItMoved) {
  under_quarry_run(KeepFreed::off, [] {
    set_release_threshold(UINT64_MAX);
    const RawStream stream = raw_stream();
    std::vector<char*> blocks(32);
    for (char*& block : blocks) block = cuda_malloc_async(64_MiB, stream.get());
    for (std::size_t index = 0; index < blocks.size(); index += 2)
      use_and_free(blocks[index], stream.get());
    ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
    trim_pool(2_GiB);
    const Busy busy(stream.get());
    char* unused = cuda_malloc_async(9_GiB, stream.get());
    ASSERT_GT(served_stats().moved_bytes, 0U);
    ok(cudaFree(unused));
    trim_pool(0);
    EXPECT_LE(sim::bytes_in_use(0), 1_GiB + 64_MiB);
  });
}

TEST(PendingFrees, GoToAnotherStreamInAShortageOnlyAsFarAsItsBlockNeeds) {
  under_quarry_run(KeepFreed::off, [] {
    const RawStream giver = raw_stream();
    const RawStream taker = raw_stream();
    std::vector<char*> blocks(16);
    for (char*& block : blocks) block = cuda_malloc_async(512_MiB, giver.get());
    sim::leave_free(0, 0);
    for (std::size_t index = 0; index < blocks.size(); index += 2)
      use_and_free(blocks[index], giver.get());
    const Busy busy(taker.get());
    cuda_malloc_async(600_MiB, taker.get());
    ok(QUARRY_RAW(cuStreamSynchronize, 2000)(giver.get()));
    EXPECT_LE(sim::bytes_in_use(0), 4_GiB + 600_MiB + 96_MiB);
    write(0, giver.get(), {cuda_malloc_async(256_MiB, giver.get()), 256_MiB, 2});
    ok(cudaStreamSynchronize(giver.get()));
    EXPECT_TRUE(busy.still());
  });
}

TEST(PendingFrees, ThatAnotherStreamHasTakenAndNotUsedGoBackWithTheirOwnWork) {
  for (const std::size_t later_takes : {0, 12}) {
    under_quarry_run(KeepFreed::off, [=] {
      const std::array streams{raw_stream(), raw_stream(), raw_stream()};
      cudaStream_t giver = streams[0].get();
      cudaStream_t taker = streams[1].get();
      cudaStream_t other = streams[2].get();
      std::vector<char*> of_other(later_takes);
      for (char*& block : of_other) block = cuda_malloc_async(128_MiB, other);
      // Each chunk gets two blocks, and the taker's needs the last chunk and one gap.
      ok(cudaFreeAsync(cuda_malloc_async(2_GiB, giver), giver));
      std::vector<char*> blocks(64);
      for (char*& block : blocks) block = cuda_malloc_async(32_MiB, giver);
      const Busy busy(taker);
      for (std::size_t index = 0; index < 64; index += 2) use_and_free(blocks[index], giver);
      use_and_free(blocks[63], giver);
      sim::leave_free(0, 0);
      cuda_malloc_async(80_MiB, taker);
      for (char* block : of_other) {
        use_and_free(block, other);
        wait_for_event(taker, recorded_event(other));
        cuda_malloc_async(128_MiB, taker);
      }
      trim_pool(0);  // It finds all of them still busy.
      for (std::size_t index = 1; index < 63; index += 2) use_and_free(blocks[index], giver);
      ok(QUARRY_RAW(cuStreamSynchronize, 2000)(giver));
      EXPECT_LE(sim::bytes_in_use(0), 192_MiB + (later_takes * 128_MiB));
      EXPECT_TRUE(busy.still());
    });
  }
}

TEST(PendingFrees, ThatAStreamHasWaitedForInAShortageKeepNoneOfItsOtherBlocks) {
  // One range of the other stream is enough, or both must be joined.
  for (const std::size_t wanted : {1_GiB, 2_GiB}) {
    under_quarry_run(KeepFreed::off, [=] {
      const RawStream stream = raw_stream();
      const RawStream other = raw_stream();
      char* first = cuda_malloc_async(1_GiB, other.get());
      char* large = cuda_malloc_async(8_GiB, stream.get());
      char* second = cuda_malloc_async(1_GiB, other.get());
      sim::leave_free(0, 0);
      const Busy busy(other.get());
      for (char* block : {first, second}) use_and_free(block, other.get());
      write(0, stream.get(), {cuda_malloc_async(wanted, stream.get()), wanted, 2});
      ok(cudaFree(large));
      EXPECT_LE(sim::bytes_in_use(0), 2_GiB + 64_MiB);
      EXPECT_TRUE(busy.still());
    });
  }
}

TEST(PendingFrees, OfAStreamThatEndsInACaptureAreOverAfterAWaitForTheDevice) {
  under_quarry_run([] {
    const RawStream captured = raw_stream();
    RawStream joined = raw_stream();
    use_and_free(cuda_malloc_async(20_MiB, joined.get()), joined.get());
    Capture capture(captured.get(), cudaStreamCaptureModeRelaxed);
    ok(cudaStreamWaitEvent(joined.get(), recorded_event(captured.get()), 0));
    ok(cudaStreamWaitEvent(captured.get(), recorded_event(joined.get()), 0));
    joined.reset();
    capture.end();
    Context::for_device(0).allocator()->trim();
    Context::for_device(0).allocator()->trim();

    // Its pages no longer count among those that may lack a fence.
    const std::size_t events = sim::calls("cuEventRecord");
    use_and_free(cuda_malloc_async(20_MiB, captured.get()), captured.get());
    EXPECT_EQ(sim::calls("cuEventRecord"), events);
  });
}

}  // namespace
}  // namespace quarry::test
