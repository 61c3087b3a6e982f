// The rule of PyTorch's and CuPy's pools: a freed block is its own stream's at once, and anybody
// else's only behind all the work that the device had at the free.

#include <functional>
#include <random>
#include <thread>

#include <quarry/detail/frameworks.hpp>
#include <quarry/interop/pytorch.hpp>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/eventually.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

using detail::Framework;
using detail::StreamLifetime;

Stream as_stream_of(Framework framework, cudaStream_t stream,
                    StreamLifetime lifetime = StreamLifetime::outlives_its_blocks) {
  return framework_stream(framework, 0, stream, lifetime);
}

class FrameworkRule : public Conformance {
 protected:
  /// Frees a block that a slow kernel on a stream that nobody declared is yet to read.
  void free_under_slow_read(std::size_t bytes, const Stream& home) const {
    const Pattern block = take(bytes, home);
    write(0, home, block);
    drain(0);
    check(0, stream(), block, slowly);
    give(block, home);
  }

  /// Whether a freed block stays with its stream. Otherwise the free waits for the device.
  static bool keeps_blocks() {
    return subject().asynchronous() || (subject().strategy == "homemade" && !subject().checked);
  }
};

INSTANTIATE_TEST_SUITE_P(EveryGpuStrategy, FrameworkRule, ::testing::ValuesIn(subjects_on(0)),
                         ::testing::PrintToStringParamName());

TEST_P(FrameworkRule, NobodyElseGetsABlockThatAnUndeclaredStreamStillReads) {
  const Stream own = new_stream();
  const Stream other = new_stream();
  const Stream home = as_stream_of(Framework::pytorch, own);
  for (const char* limit : {"", "limit=64MiB"}) {
    for (const Stream& taker : {as_stream_of(Framework::pytorch, other),
                                as_stream_of(Framework::cupy, own), own, other}) {
      remake(limit);
      const Context context = new_context();  // A framework always allocates through one.
      free_under_slow_read(40_MiB, home);
      use_briefly(40_MiB, taker);
      EXPECT_EQ(mismatches(0), 0U);
    }
  }
}

TEST_P(FrameworkRule, NeitherATrimNorTheAllocatorsEndTakesMemoryFromUnderThatStream) {
  const Stream own = new_stream();
  const Stream home = as_stream_of(Framework::pytorch, own);
  free_under_slow_read(40_MiB, home);
  allocator->trim();
  EXPECT_EQ(stats().reserved_bytes, 0U);
  {
    const Context context = new_context();
    free_under_slow_read(40_MiB, home);
  }
  remake({});
}

TEST_P(FrameworkRule, ItsOwnStreamReusesABlockAtOnceAndNothingWaits) {
  if (!keeps_blocks()) GTEST_SKIP() << "this strategy waits by design";
  const Stream own = new_stream();
  const Stream other = new_stream();
  const Stream home = as_stream_of(Framework::cupy, own);
  use_briefly(8_MiB, home);
  const std::size_t reserved = stats().reserved_bytes;
  const Busy busy(own);
  for (int round = 0; round < 20; ++round) {
    // As a program may wrap its stream anew each time.
    use_briefly(8_MiB, as_stream_of(Framework::cupy, own, StreamLifetime::unknown));
  }
  EXPECT_EQ(stats().reserved_bytes, reserved);
  use_briefly(8_MiB, as_stream_of(Framework::cupy, other));
  other.synchronize();
  EXPECT_TRUE(busy.still());
}

TEST_P(FrameworkRule, ARecordedBlockComesBackToItsStreamWhenTheOtherIsDone) {
  if (!keeps_blocks()) GTEST_SKIP() << "this strategy waits by design";
  const Stream own = new_stream();
  const Stream home = as_stream_of(Framework::pytorch, own);
  const Pattern block = take(32_MiB, home);
  Pattern second;
  {
    const Busy busy(stream());
    allocator->use_on(block.pointer, stream());
    give(block, home);
    second = take(32_MiB, home);
    own.synchronize();
    EXPECT_NE(second.pointer, block.pointer);
    EXPECT_TRUE(busy.still());
  }
  stream().synchronize();
  const Pattern third = take(32_MiB, home);
  EXPECT_EQ(third.pointer, block.pointer);
  give(second, home);
  give(third, home);
}

TEST_P(FrameworkRule, AStreamMayBeDestroyedBeforeItsBlocks) {
  RawStream external = raw_stream();
  const Stream home = as_stream_of(Framework::cupy, external.get(), StreamLifetime::unknown);
  const Pattern block = take(1_MiB, home);
  write(0, home, block);
  check(0, home, block, slowly);
  external.reset();
  give(block, home);
  const RawStream next = raw_stream();
  use_briefly(1_MiB, as_stream_of(Framework::cupy, next.get(), StreamLifetime::unknown));
}

TEST_P(FrameworkRule, AGraphsBlocksGoBackUnderTheSameRule) {
  remake("limit=64MiB");
  const Stream own = new_stream();
  const Stream home = as_stream_of(Framework::cupy, own);
  Capture capture(own);
  const Pattern block = take(40_MiB, home);
  std::ignore = capture.end();
  write(0, stream(), block);
  check(0, stream(), block, slowly);
  give(block, home);
  const Stream other = new_stream();
  // The graph lets go of its memory on a thread of CUDA's.
  EXPECT_TRUE(eventually([&] {
    try {
      use_briefly(40_MiB, other);
      return true;
    } catch (const OutOfMemory&) {
      return false;
    }
  }));
}

TEST_P(FrameworkRule, ALoopOfGraphsReusesTheirMemory) {
  if (!keeps_blocks()) GTEST_SKIP() << "this strategy waits by design";
  const Stream own = new_stream();
  const Stream home = as_stream_of(Framework::cupy, own);
  for (int round = 0; round < 20; ++round) {
    Capture capture(own);
    give(take(16_MiB, home), home);
    std::ignore = capture.end();
    // A real GPU lets go of a graph's memory on a thread of its own.
    std::this_thread::sleep_for(std::chrono::milliseconds(simulated() ? 0 : 2));
  }
  EXPECT_LE(stats().reserved_bytes, 8 * 16_MiB);
}

TEST_P(FrameworkRule, AStalledRecordedStreamDelaysOnlyItsOwnBlocks) {
  if (!keeps_blocks()) GTEST_SKIP() << "this strategy waits by design";
  const Stream own = new_stream();
  const Stream stalled = new_stream();
  const Stream home = as_stream_of(Framework::pytorch, own);
  const auto free_recorded = [&](const Pattern& block, std::initializer_list<Stream> readers) {
    for (const Stream& reader : readers) allocator->use_on(block.pointer, reader);
    write(0, stream(), {block.pointer, 1_KiB, 1}, std::chrono::microseconds(200));
    give(block, home);
    stream().synchronize();
  };
  use_briefly(16_MiB, home);
  own.synchronize();
  const Busy busy(stalled);
  free_recorded(take(16_MiB, home), {stream(), stalled});
  free_recorded(take(16_MiB, home), {stalled, stream()});
  for (int round = 0; round < 20; ++round) free_recorded(take(16_MiB, home), {stream()});
  EXPECT_LE(stats().reserved_bytes, 6 * 16_MiB);
}

TEST_P(FrameworkRule, AParentThatIsShortGetsABudgetsRecordedBlocks) {
  remake("limit=64MiB");
  const auto budget = make_budget(allocator, 64_MiB);
  const Stream own = new_stream();
  const Stream home = as_stream_of(Framework::pytorch, own);
  const Pattern block = fresh_pattern(budget->allocate(40_MiB, home), 40_MiB);
  budget->use_on(block.pointer, stream());
  write(0, stream(), block, slowly);
  budget->deallocate(block.pointer, block.bytes, home);
  use_briefly(40_MiB, own);
}

TEST(FrameworkRuleOnCaching, KeepsNoMoreThanMaxCached) {
  QUARRY_NEEDS_GPUS(1);
  const auto caching = make_allocator(0, "caching:max_cached=16MiB");
  const Stream home = as_stream_of(Framework::pytorch, nullptr);
  caching->deallocate(caching->allocate(64_MiB, home), 64_MiB, home);
  EXPECT_EQ(caching->stats().reserved_bytes, 0U);
}

/// Runs 100 batches of 16 MiB, each on a stream of its own, and expects memory to stay level.
void expect_level(
    std::size_t most_batches_reserved,
    const std::function<void(const std::function<void(cudaStream_t)>&)>& on_new_stream) {
  in_child([&] {
    const auto pool = make_allocator(0, "pool");
    for (int batch = 0; batch < 100; ++batch) {
      on_new_stream([&](cudaStream_t stream) {
        const Stream home = as_stream_of(Framework::cupy, stream, StreamLifetime::unknown);
        const Pattern block = fresh_pattern(pool->allocate(16_MiB, home), 16_MiB);
        write(0, stream, block);
        check(0, stream, block, std::chrono::microseconds(500));
        pool->deallocate(block.pointer, block.bytes, home);
      });
      if (batch % 2 == 1) drain(0);
    }
    EXPECT_EQ(mismatches(0), 0U);
    EXPECT_LE(pool->stats().reserved_bytes, most_batches_reserved * 16_MiB);
  });
}

TEST(FrameworkStreams, ANewOneTakesOverFromOneThatHasEndedAndFinished) {
  QUARRY_NEEDS_GPUS(1);
  expect_level(simulated() ? 4 : 12, [](const auto& run) {
    const RawStream stream = raw_stream();
    run(stream.get());
    end_framework_stream(Framework::cupy, 0, stream.get());
  });
}

TEST(FrameworkStreams, ANewThreadsDefaultStreamTakesOverLikewise) {
  QUARRY_NEEDS_GPUS(1);
  expect_level(4, [](const auto& run) { std::jthread([&] { run(cudaStreamPerThread); }).join(); });
}

TEST(FrameworkStreams, ThoseThatAreDestroyedWithoutNoticeDoNotPileUp) {
  if (!simulated()) GTEST_SKIP() << "CUDA does not promise to use a handle again";
  expect_level(12, [](const auto& run) { run(raw_stream().get()); });
}

TEST(FrameworkStreams, OneWithAnotherHandleTakesOverOnlyBehindAllTheDevicesWork) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const auto pool = make_allocator(0, "pool");
    const RawStream reader = raw_stream();
    std::vector<RawStream> streams;  // While they are kept, no handle is used again.
    for (int batch = 0; batch < 30; ++batch) {
      cudaStream_t own = streams.emplace_back(raw_stream()).get();
      const Stream home = as_stream_of(Framework::cupy, own);
      const Pattern block = fresh_pattern(pool->allocate(16_MiB, home), 16_MiB);
      write(0, own, block);
      ok(cudaStreamSynchronize(own));
      check(0, reader.get(), block, std::chrono::milliseconds(2));
      pool->deallocate(block.pointer, block.bytes, home);
      end_framework_stream(Framework::cupy, 0, own);
    }
    EXPECT_EQ(mismatches(0), 0U);
    EXPECT_LE(pool->stats().reserved_bytes, 9 * 16_MiB);
  });
}

TEST(FrameworkRuleUnderCheck, BlocksThatAreLiveAtExitAreNoLeaks) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    Context::for_device(0).set_allocator("pool:check");
    EXPECT_NE(quarry_torch_allocate(1_MiB, 0, nullptr), nullptr);
  });
}

// Aliases and old homes can be unmapped only after a wait for the device, which never comes here.
TEST(FrameworkRuleOnThePool, SizesThatNeverRepeatNeedNoWaitAndLittleWaste) {
  if (!simulated()) GTEST_SKIP() << "a real GPU's stream cannot be stalled for this long";
  const auto pool = make_allocator(0, "pool");
  const Stream own = Stream::create(0);
  const Stream home = as_stream_of(Framework::pytorch, own);
  const Busy busy(own);
  std::mt19937_64 random(1);
  std::vector<Pattern> blocks(16);
  for (int request = 0; request < 4000; ++request) {
    Pattern& block = blocks[random() % blocks.size()];
    pool->deallocate(block.pointer, block.bytes, home);
    block.bytes = 16_MiB + random() % 500_MiB;
    block.pointer = pool->allocate(block.bytes, home);
  }
  EXPECT_TRUE(busy.still());
  EXPECT_LT(pool->stats().reserved_bytes, pool->stats().peak_live_bytes * 3 / 2);
  for (const Pattern& block : blocks) pool->deallocate(block.pointer, block.bytes, home);
}

TEST(FrameworkRuleOnThePool, ThreadsUnderATightLimitAreNeverRefusedWhatFits) {
  QUARRY_NEEDS_GPUS(1);
  const auto pool = make_allocator(0, "pool:limit=320MiB");
  std::vector<std::jthread> threads;
  for (std::uint64_t seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&pool, seed] {
      const Stream own = Stream::create(0);
      const Stream home = as_stream_of(Framework::pytorch, own);
      std::mt19937_64 random(seed);
      for (int request = 0; request < 300; ++request) {
        const std::size_t bytes = 1_MiB + random() % 63_MiB;
        Pattern block;
        ASSERT_NO_THROW(block = fresh_pattern(pool->allocate(bytes, home), bytes));
        write(0, own, block);
        check(0, own, block);
        pool->deallocate(block.pointer, bytes, home);
      }
    });
  }
  threads.clear();
  EXPECT_EQ(mismatches(0), 0U);
}

}  // namespace
}  // namespace quarry::test
