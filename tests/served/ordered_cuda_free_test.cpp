// `cudaFree` of a block from `cudaMallocAsync`. It waits for nothing and orders no streams, but the
// block's stream may still be at work on an earlier block in its place.

#include <array>
#include <random>
#include <thread>
#include <vector>

#include "platform/preload_link.hpp"
#include "served/program.hpp"

namespace quarry::test {
namespace {

using Blocks = std::vector<char*>;

constexpr std::size_t total_bytes = 256_MiB;

Blocks allocate_all(std::size_t size, cudaStream_t stream) {
  Blocks blocks(total_bytes / size);
  for (char*& block : blocks) block = cuda_malloc_async(size, stream);
  return blocks;
}

/// Blocks that nothing has used, in memory that the stream's pending work does use.
Blocks allocate_behind_work(std::size_t size, cudaStream_t stream) {
  const Blocks earlier = allocate_all(size, stream);
  for (char* block : earlier) write(0, stream, {block, 1_KiB, 1});
  for (char* block : earlier) ok(cudaFreeAsync(block, stream));
  return allocate_all(size, stream);
}

/// The simulator fails the test if that memory is reused or unmapped too early.
void free_and_reuse(const Blocks& blocks) {
  const RawStream working = raw_stream();
  const RawStream other = raw_stream();
  const Busy busy(working.get());
  for (char* block : blocks) ok(cudaFree(block));
  const std::size_t size = total_bytes / blocks.size();
  for (char* block : allocate_all(size, other.get())) {
    write(0, other.get(), {block, size, 2});
    ok(cudaFreeAsync(block, other.get()));
  }
  EXPECT_TRUE(busy.still());
}

/// The parameter is the size of the blocks.
class OrderedCudaFree : public ::testing::TestWithParam<std::size_t> {
 protected:
  /// Runs `program` where freed memory is to go back at once, as all of it must have in the end.
  static void run(const std::function<void()>& program) {
    under_quarry_run(KeepFreed::off, [&] {
      program();
      ok(QUARRY_RAW(cuCtxSynchronize, 2000)());
      EXPECT_LT(sim::bytes_in_use(0), 64_MiB);
    });
  }
};

INSTANTIATE_TEST_SUITE_P(, OrderedCudaFree, ::testing::Values(1_MiB, 16_MiB, 128_MiB),
                         ::testing::PrintToStringParamName());

TEST_P(OrderedCudaFree, StaysBehindEachKindOfStream) {
  run([] { free_and_reuse(allocate_behind_work(GetParam(), raw_stream().release())); });
  run([] { free_and_reuse(allocate_behind_work(GetParam(), cudaStreamLegacy)); });
  run([] { free_and_reuse(allocate_behind_work(GetParam(), cudaStreamPerThread)); });
}

TEST_P(OrderedCudaFree, StaysBehindAStreamThatIsGone) {
  for (const bool sees_streams : {true, false}) {
    run([=] {
      quarry_preload_link.may_miss_calls = !sees_streams;
      const Blocks blocks = allocate_behind_work(GetParam(), raw_stream().get());
      free_and_reuse(blocks);
    });
  }
}

TEST_P(OrderedCudaFree, StaysBehindAnotherThreadsDefaultStream) {
  run([] {
    Blocks blocks;
    std::thread([&] { blocks = allocate_behind_work(GetParam(), cudaStreamPerThread); }).join();
    free_and_reuse(blocks);
  });
}

TEST_P(OrderedCudaFree, StaysBehindAStreamThatIsBeingCaptured) {
  run([] {
    const RawStream stream = raw_stream();
    const Blocks blocks = allocate_behind_work(GetParam(), stream.get());
    Capture capture(stream.get(), cudaStreamCaptureModeRelaxed);
    free_and_reuse(blocks);
    capture.end();
  });
}

// The pool forgets a stream that has no free memory, once others have come and gone.
TEST_P(OrderedCudaFree, StaysBehindAStreamThatHasMadeNoRequestForLong) {
  for (const bool is_legacy : {false, true}) {
    run([=] {
      const Blocks blocks =
          allocate_behind_work(GetParam(), is_legacy ? cudaStreamLegacy : raw_stream().get());
      for (int count = 0; count < 100; ++count) {
        const RawStream brief = raw_stream();
        ok(cudaFreeAsync(cuda_malloc_async(1_KiB, brief.get()), brief.get()));
      }
      free_and_reuse(blocks);
    });
  }
}

TEST_P(OrderedCudaFree, StaysBehindItsStreamWithAnyOptionOrStrategy) {
  for (const char* spec : {"pool:poison", "pool:lasting_streams", "async", "caching"}) {
    SCOPED_TRACE(spec);
    under_quarry_run(
        [] {
          const RawStream created = raw_stream();
          for (cudaStream_t stream : {created.get(), cudaStreamLegacy, cudaStreamPerThread}) {
            free_and_reuse(allocate_behind_work(GetParam(), stream));
          }
        },
        spec);
  }
}

TEST_P(OrderedCudaFree, OrdersNoBlockingStreams) {
  run([] {
    const Blocks blocks = allocate_behind_work(GetParam(), cudaStreamLegacy);
    const RawStream first = raw_stream(cudaStreamDefault);
    const RawStream second = raw_stream(cudaStreamDefault);
    const Busy busy(first.get());
    for (char* block : blocks) ok(cudaFree(block));
    ok(cudaFree(cuda_malloc_async(GetParam(), cudaStreamLegacy)));
    ok(sim::launch(second.get()));
    ok(cudaStreamSynchronize(second.get()));
    EXPECT_TRUE(busy.still());
  });
}

void expect_back_at_once(const Blocks& blocks, cudaStream_t stream) {
  ok(cudaStreamSynchronize(stream));
  const Busy busy(stream);
  for (char* block : blocks) ok(cudaFree(block));
  EXPECT_LT(sim::bytes_in_use(0), 64_MiB) << "on stream " << stream;
  EXPECT_TRUE(busy.still());
}

TEST_P(OrderedCudaFree, GivesMemoryBackAtOnceWhileItsStreamHasLaterWork) {
  run([] {
    // The first request there starts CUDA's callback thread, which takes a moment.
    ok(cudaFree(cuda_malloc_async(1, cudaStreamPerThread)));
    sim::finish_work();
    const RawStream created = raw_stream();
    for (cudaStream_t stream : {created.get(), cudaStreamLegacy, cudaStreamPerThread}) {
      for (int round = 0; round < 2; ++round)
        expect_back_at_once(allocate_all(GetParam(), stream), stream);
    }
    for (cudaStream_t stream : {created.get(), cudaStreamLegacy, cudaStreamPerThread}) {
      expect_back_at_once(allocate_behind_work(GetParam(), stream), stream);
    }
  });
}

TEST_P(OrderedCudaFree, GivesMemoryBackAtOnceWhileItsStreamHasALaterFreePending) {
  run([] {
    const RawStream created = raw_stream();
    for (cudaStream_t stream : {created.get(), cudaStreamLegacy}) {
      char* small = cuda_malloc_async(1_KiB, stream);
      const Blocks blocks = allocate_behind_work(GetParam(), stream);
      ok(cudaStreamSynchronize(stream));
      const Busy busy(stream);
      use_and_free(small, stream);
      for (char* block : blocks) ok(cudaFree(block));
      EXPECT_LT(sim::bytes_in_use(0), 100_MiB);
      EXPECT_TRUE(busy.still());
    }
  });
}

TEST_P(OrderedCudaFree, LetsItsOwnBusyStreamHaveTheMemoryAgain) {
  run([] {
    const RawStream created = raw_stream();
    for (cudaStream_t stream : {created.get(), cudaStreamLegacy}) {
      const Busy busy(stream);
      for (int round = 0; round < 100; ++round) {
        use_and_free(cuda_malloc_async(GetParam(), stream), stream);
        ok(cudaFree(cuda_malloc_async(GetParam(), stream)));
      }
      EXPECT_LE(sim::bytes_in_use(0), 2 * GetParam() + 32_MiB);
      EXPECT_TRUE(busy.still());
    }
  });
}

// A stream that has never freed anything comes by busy memory only in a shortage.
TEST_P(OrderedCudaFree, StaysBehindTheStreamThatItsOwnWasMadeToWaitFor) {
  under_quarry_run(
      [] {
        const RawStream first = raw_stream();
        const RawStream second = raw_stream();
        const RawStream third = raw_stream();
        for (char* block : allocate_all(GetParam(), first.get())) use_and_free(block, first.get());
        for (char* block : allocate_all(GetParam(), second.get())) ok(cudaFree(block));
        for (char* block : allocate_all(GetParam(), third.get())) use_and_free(block, third.get());
      },
      "pool:limit=256MiB");
}

TEST_P(OrderedCudaFree, IsSafeAmongRandomFreesEventsAndWaits) {
  for (const char* spec : {"pool", "pool:limit=4GiB"}) {
    under_quarry_run(
        [] {
          const std::array created{raw_stream(), raw_stream()};
          const std::array streams{created[0].get(), created[1].get(), cudaStreamLegacy,
                                   cudaStreamPerThread};
          std::array<std::vector<Pattern>, streams.size()> live;
          std::array<CUevent, 8> events{};
          for (CUevent& event : events) ok(QUARRY_RAW(cuEventCreate, 2000)(&event, 0));
          std::mt19937 random(GetParam());
          for (std::uint32_t step = 0; step < 3000; ++step) {
            const std::size_t index = random() % streams.size();
            cudaStream_t stream = streams.at(index);
            std::vector<Pattern>& own = live.at(index);
            const std::size_t bytes = 4 * (1 + (random() % (GetParam() / 4)));
            const auto choice = random() % 32;
            if (choice < 10 && own.size() < 6) {
              own.push_back({cuda_malloc_async(bytes, stream), bytes, step});
              write(0, stream, own.back());
            } else if (choice < 20 && !own.empty()) {
              std::swap(own[random() % own.size()], own.back());
              check(0, stream, own.back());
              ok(cudaFreeAsync(own.back().pointer, stream));
              own.pop_back();
            } else if (choice < 24) {
              ok(cudaFree(cuda_malloc_async(bytes, stream)));
            } else if (choice < 31) {
              ok(QUARRY_RAW(cuEventRecord, 2000)(events.at(random() % events.size()), stream));
            } else {
              ok(QUARRY_RAW(cuEventSynchronize, 2000)(events.at(random() % events.size())));
            }
          }
          EXPECT_EQ(mismatches(0), 0U);
        },
        spec);
  }
}

}  // namespace
}  // namespace quarry::test
