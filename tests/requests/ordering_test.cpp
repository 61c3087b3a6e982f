// No block goes to new work while old work may still touch it.
//
// Each test queues slow work, frees its block, and has quick work take whatever comes next. A real
// GPU shows a fault as a wrong pattern, and the simulator as a race.

#include <thread>

#include <quarry/raw.hpp>

#include "harness/conformance.hpp"

namespace quarry::test {
namespace {

class Ordering : public Conformance {
 protected:
  /// Frees a block that a slow kernel on `on` is yet to write.
  void free_under_slow_write(std::size_t bytes, StreamRef on) const {
    const Pattern block = take(bytes, on);
    write(device(), on, block, slowly);
    give(block, on);
  }

  /// Fills a new block at once, and expects it to be intact when all work has finished.
  void expect_new_block_intact(std::size_t bytes, StreamRef on) const {
    const Pattern block = take(bytes, on);
    write(device(), on, block);
    drain(device());
    EXPECT_TRUE(holds(device(), on, block));
    give(block, on);
  }
};

INSTANTIATE_TEST_SUITE_P(EveryGpuStrategy, Ordering, ::testing::ValuesIn(subjects_on(0)),
                         ::testing::PrintToStringParamName());

TEST_P(Ordering, AnotherStreamGetsNoBusyBlock) {
  for (const Path path : both_paths) {
    const Stream other = new_stream();
    free_under_slow_write(1_MiB, via(path, stream()));
    expect_new_block_intact(1_MiB, via(path, other));
  }
}

TEST_P(Ordering, UnderPressureAnotherStreamGetsABusyBlockOnlyAfterItsWork) {
  for (const Path path : both_paths) {
    remake("limit=64MiB");
    const Stream other = new_stream();
    free_under_slow_write(40_MiB, via(path, stream()));
    expect_new_block_intact(40_MiB, via(path, other));
  }
}

TEST_P(Ordering, AStreamWithAReusedHandleGetsNoBusyBlock) {
  for (const Path path : both_paths) {
    free_under_slow_write(1_MiB, via(path, new_stream()));
    expect_new_block_intact(1_MiB, via(path, new_stream()));
  }
}

TEST_P(Ordering, ABorrowedStreamWithAReusedHandleGetsNoBusyBlock) {
  {
    const RawStream first = raw_stream();
    free_under_slow_write(1_MiB, Stream::borrow(device(), first.get()));
  }
  const RawStream second = raw_stream();
  expect_new_block_intact(1_MiB, Stream::borrow(device(), second.get()));
}

TEST_P(Ordering, AFreeIsOrderedOnItsOwnStreamAndNotTheAllocations) {
  for (const Path path : both_paths) {
    const Stream other = new_stream();
    const Pattern block = take(1_MiB, via(path, stream()));
    other.wait(Event(stream()));
    write(device(), other, block, slowly);
    give(block, via(path, other));
    expect_new_block_intact(1_MiB, via(path, stream()));
  }
}

TEST_P(Ordering, ABlockOutlivesTheStreamItWasAllocatedOn) {
  for (const Path path : both_paths) {
    const Pattern block = take(1_MiB, via(path, new_stream()));
    drain(device());
    write(device(), stream(), block);
    check(device(), stream(), block);
    give(block, via(path, stream()));
  }
}

TEST_P(Ordering, TwoThreadsDefaultStreamsShareNoBusyBlock) {
  const Stream wrapped = Stream::borrow(device(), cudaStreamPerThread);
  for (const Path path : both_paths) {
    const StreamRef own = via(path, wrapped);
    std::jthread([&] { free_under_slow_write(1_MiB, own); }).join();
    expect_new_block_intact(1_MiB, own);
  }
}

TEST_P(Ordering, ABlockFreedOnAnotherThreadsDefaultStreamWaitsForThatOne) {
  const Pattern block = take(1_MiB, cudaStreamPerThread);
  drain(device());
  std::jthread([&] {
    write(device(), cudaStreamPerThread, block, slowly);
    give(block, cudaStreamPerThread);
  }).join();
  expect_new_block_intact(1_MiB, cudaStreamPerThread);
}

TEST_P(Ordering, TheLegacyStreamsBusyBlockStaysFromANonBlockingStream) {
  free_under_slow_write(1_MiB, nullptr);
  expect_new_block_intact(1_MiB, stream());
  free_under_slow_write(1_MiB, Stream::legacy(device()));
  expect_new_block_intact(1_MiB, stream());
}

TEST_P(Ordering, AFreeOnTheLegacyStreamOrdersTheBlockingStreamsThatUseItsBlock) {
  const std::array users{raw_stream(cudaStreamDefault), raw_stream(cudaStreamDefault)};
  const Stream legacy = Stream::legacy(device());
  for (const Path path : both_paths) {
    for (const RawStream& user : users) {
      const Pattern block = take(1_MiB, via(path, legacy));
      write(device(), user.get(), block);
      check(device(), user.get(), block, slowly);
      give(block, via(path, legacy));
    }
  }
}

TEST_P(Ordering, ADeclaredReaderSeesTheOldData) {
  for (const Path path : both_paths) {
    const Pattern block = take(1_MiB, via(path, stream()));
    write(device(), stream(), block);
    {
      const Stream reader = new_stream();
      reader.wait(Event(stream()));
      allocator->use_on(block.pointer, reader);
      check(device(), reader, block, slowly);
    }
    give(block, via(path, stream()));
    expect_new_block_intact(1_MiB, via(path, stream()));
  }
}

TEST_P(Ordering, AFreeWaitsForEachOfSeveralDeclaredStreams) {
  const Pattern block = take(1_MiB);
  write(device(), stream(), block);
  for (const Stream& reader : {new_stream(), Stream::legacy(device()), new_stream()}) {
    reader.wait(Event(stream()));
    check(device(), reader, block, slowly);
    allocator->use_on(block.pointer, reader);
    allocator->use_on(block.pointer, reader);
  }
  allocator->use_on(block.pointer, stream());
  give(block);
  expect_new_block_intact(1_MiB, stream());
}

TEST_P(Ordering, TrimmingWaitsForRunningWork) {
  for (const Path path : both_paths) {
    free_under_slow_write(4_MiB, via(path, stream()));
    allocator->trim();
    EXPECT_EQ(stats().reserved_bytes, 0U);
  }
}

TEST_P(Ordering, DestroyingTheAllocatorWaitsForRunningWork) {
  for (const Path path : both_paths) {
    free_under_slow_write(4_MiB, via(path, stream()));
    remake({});
    expect_new_block_intact(4_MiB, new_stream());
  }
}

TEST_P(Ordering, ACachingStrategyNeverWaitsForABusyStream) {
  if (!subject().asynchronous()) GTEST_SKIP() << "this strategy waits by design";
  const Stream other = new_stream();
  use_briefly(1_MiB, stream());
  drain(device());
  const Busy busy(stream());
  for (const Path path : both_paths) {
    give(take(1_MiB, via(path, stream())), via(path, stream()));
    give(take(1_MiB, via(path, other)), via(path, other));
  }
  std::ignore = stats();
  EXPECT_TRUE(busy.still());
}

// As when a kernel on one stream waits for a signal that the other is yet to send.
TEST_P(Ordering, AStreamRunsAtOnceBesideGibibytesThatABusyOneHasFreed) {
  if (!subject().asynchronous()) GTEST_SKIP() << "this strategy waits by design";
  const std::size_t bytes = subject().host_visible ? 256_MiB : 2_GiB;
  const Stream other = new_stream();
  const Pattern block = take(bytes);
  const Busy busy(stream());
  give(block);
  give(take(bytes, other), other);
  other.synchronize();
  EXPECT_TRUE(busy.still());
}

TEST_P(Ordering, ADeclaredStreamHoldsUpNeitherTheFreeingOneNorARawBlock) {
  if (!subject().asynchronous()) GTEST_SKIP() << "this strategy waits by design";
  const Context context = new_context();
  const Stream reader = new_stream();
  const Pattern block = take(1_MiB);
  void* raw = nullptr;
  {
    const Busy busy(reader);
    allocator->use_on(block.pointer, reader);
    give(block);
    use_briefly(1_MiB, stream());
    stream().synchronize();
    raw = allocate_raw(context, 1_MiB);
    EXPECT_TRUE(busy.still());
  }
  free_raw(raw);
}

TEST_P(Ordering, AStalledDeclaredStreamDelaysOnlyItsOwnBlocks) {
  if (!subject().asynchronous()) GTEST_SKIP() << "this strategy waits by design";
  const Stream stalled = new_stream();
  const Stream reader = new_stream();
  const auto use_on = [&](std::size_t bytes, const Stream& other) {
    const Pattern block = take(bytes);
    allocator->use_on(block.pointer, other);
    reader.wait(Event(stream()));
    write(device(), reader, {block.pointer, 1_KiB, 1}, std::chrono::microseconds(200));
    give(block);
    reader.synchronize();
    stream().synchronize();
  };
  use_on(16_MiB, reader);
  const Busy busy(stalled);
  use_on(1_KiB, stalled);
  for (int round = 0; round < 20; ++round) use_on(16_MiB, reader);
  EXPECT_LE(stats().reserved_bytes, 6 * 16_MiB);
}

TEST_P(Ordering, TheAllocatorsEndGivesBackABlockThatADeclaredStreamStillUses) {
  const Stream reader = new_stream();
  const Pattern block = take(1_MiB);
  allocator->use_on(block.pointer, reader);
  reader.wait(Event(stream()));
  write(device(), reader, block, slowly);
  give(block);
  remake({});
}

TEST_P(Ordering, AWaitInAShortageHoldsUpNoLaterRequestThatHasRoom) {
  if (!subject().asynchronous() || subject().strategy != "pool") {
    GTEST_SKIP() << "only the pool passes busy memory on";
  }
  remake("limit=128MiB");
  const Stream short_of_memory = new_stream();
  const Stream other = new_stream();
  const std::array blocks{take(50_MiB), take(50_MiB)};
  const Busy busy(stream());
  for (const Pattern& block : blocks) give(block);
  const Pattern large = take(110_MiB, short_of_memory);
  use_briefly(1_MiB, other);
  other.synchronize();
  EXPECT_TRUE(busy.still());
  give(large, short_of_memory);
}

TEST_P(Ordering, OneStreamReusesItsBusyBlocksInPlaceOfGrowing) {
  if (subject().host_visible) GTEST_SKIP() << "the host could write a block that is still busy";
  if (!subject().asynchronous()) GTEST_SKIP() << "this strategy waits by design";
  for (const Path path : both_paths) {
    remake({});
    use_briefly(4_MiB, via(path, stream()));
    const std::size_t reserved = stats().reserved_bytes;
    const Busy busy(stream());
    for (int round = 0; round < 20; ++round) use_briefly(4_MiB, via(path, stream()));
    EXPECT_EQ(stats().reserved_bytes, reserved);
  }
}

}  // namespace
}  // namespace quarry::test
