// Allocators and CUDA graphs. Every capture here is begun with the plain CUDA call.

#include <thread>

#include "harness/conformance.hpp"
#include "harness/eventually.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

constexpr std::array every_mode{cudaStreamCaptureModeGlobal, cudaStreamCaptureModeThreadLocal,
                                cudaStreamCaptureModeRelaxed};

class Capturing : public Conformance {
 protected:
  /// Launches a graph twice among blocks that would take its memory if the allocator let them.
  void replay_among_canaries(const Executable& executable, std::size_t bytes) const {
    allocator->trim();
    const std::array canaries{take(bytes), take(bytes), take(bytes, stream().get())};
    write(device(), stream(), canaries);
    ok(cudaGraphLaunch(executable.get(), stream()));
    allocator->trim();
    ok(cudaGraphLaunch(executable.get(), stream()));
    check(device(), stream(), canaries);
    EXPECT_EQ(mismatches(device()), 0U);
    for (const Pattern& canary : canaries) give(canary);
  }
};

INSTANTIATE_TEST_SUITE_P(EveryGpuStrategy, Capturing, ::testing::ValuesIn(subjects_on(0)),
                         ::testing::PrintToStringParamName());

TEST_P(Capturing, TheFirstAllocationEverAndAWarmOneWorkInEachMode) {
  for (const auto mode : every_mode) {
    for (const Path path : both_paths) {
      remake({});
      for (int round = 0; round < 2; ++round) {
        Capture capture(stream(), mode);
        use_briefly(1_MiB, via(path, stream()));
        ok(cudaGraphLaunch(instantiate(capture.end()).get(), stream()));
        use_briefly(1_MiB, via(path, stream()));
      }
      drain(device());
      EXPECT_TRUE(trims_to_nothing());
    }
  }
}

TEST_P(Capturing, ATemporaryStaysWithItsGraph) {
  for (const Path path : both_paths) {
    Capture capture(stream());
    use_briefly(1_MiB, via(path, stream()));
    replay_among_canaries(instantiate(capture.end()), 1_MiB);
  }
}

TEST_P(Capturing, AnOlderBlockFreedInACaptureStaysWithItsGraphInEachMode) {
  for (const auto mode : every_mode) {
    const Pattern older = take(1_MiB);
    write(device(), stream(), older);
    Capture capture(stream(), mode);
    check(device(), stream(), older);
    give(older);
    use_briefly(1_MiB, stream());
    replay_among_canaries(instantiate(capture.end()), 1_MiB);
  }
}

TEST_P(Capturing, ALabelledBlockFreedInACaptureStaysWithItsGraph) {
  give(take(1_KiB));  // An allocator's first request takes the slow path.
  const Label label("older");
  const Pattern older = take(1_MiB);
  write(device(), stream(), older);
  Capture capture(stream());
  check(device(), stream(), older);
  give(older);
  replay_among_canaries(instantiate(capture.end()), 1_MiB);
}

TEST_P(Capturing, ABlockAllocatedInACaptureAndFreedAfterItStaysWithItsGraph) {
  Capture capture(stream());
  const Pattern result = take(1_MiB);
  write(device(), stream(), result);
  const Executable executable = instantiate(capture.end());
  ok(cudaGraphLaunch(executable.get(), stream()));
  check(device(), stream(), result);
  give(result);
  replay_among_canaries(executable, 1_MiB);
}

TEST_P(Capturing, ABlockAllocatedInACaptureOutlivesItsGraph) {
  Capture capture(stream());
  const Pattern result = take(1_MiB);
  write(device(), stream(), result);
  ok(cudaGraphLaunch(instantiate(capture.end()).get(), stream()));
  drain(device());
  allocator->trim();
  use_briefly(1_MiB, stream());
  check(device(), stream(), result);
  give(result);
}

TEST_P(Capturing, AGraphsMemoryIsReservedUntilItsLastExecutableIsGone) {
  Capture capture(stream());
  use_briefly(1_MiB, stream());
  Graph graph = capture.end();
  Executable executable = instantiate(graph);
  graph.reset();
  allocator->trim();
  EXPECT_EQ(stats().live_bytes, 0U);
  EXPECT_GE(stats().reserved_bytes, 1_MiB);
  executable.reset();
  EXPECT_TRUE(trims_to_nothing());
}

TEST_P(Capturing, ABlockOfTwoGraphsStaysUntilBothAreGoneInEitherOrder) {
  allocator = make_budget(allocator, 1_GiB);
  const auto comes_to_hold = [&](std::size_t bytes) {
    return eventually([&] {
      allocator->trim();
      return stats().live_bytes == bytes;
    });
  };
  for (const int first : {0, 1}) {
    std::array<Graph, 2> graphs;
    Pattern passed_on;
    for (const int index : {0, 1}) {
      Capture capture(stream());
      use_briefly(1_KiB, stream());
      index == 0 ? void(passed_on = take(1_MiB)) : give(passed_on);
      graphs.at(index) = capture.end();
    }
    graphs.at(first).reset();
    EXPECT_TRUE(comes_to_hold(1_MiB + 1_KiB));
    graphs.at(1 - first).reset();
    EXPECT_TRUE(comes_to_hold(0));
  }
}

TEST_P(Capturing, AGraphDestroyedWhileRunningKeepsItsMemoryToTheEnd) {
  Capture capture(stream());
  const Pattern temporary = take(1_MiB);
  write(device(), stream(), temporary, slowly);
  give(temporary);
  ok(cudaGraphLaunch(instantiate(capture.end()).get(), stream()));

  const Stream other = new_stream();
  const Pattern canary = take(1_MiB, other);
  write(device(), other, canary);
  allocator->trim();
  drain(device());
  check(device(), other, canary);
  give(canary, other);
}

TEST_P(Capturing, AGraphOutlivesTheLastHandleToItsAllocator) {
  Capture capture(stream());
  use_briefly(1_MiB, stream());
  Executable executable = instantiate(capture.end());
  const std::weak_ptr<Allocator> watched = allocator;
  remake({});
  replay_among_canaries(executable, 1_MiB);
  executable.reset();
  EXPECT_TRUE(eventually([&] {
    give(take(1));
    return watched.expired();
  }));
}

TEST_P(Capturing, WorkFromBeforeACaptureStillGuardsABlockFreedInIt) {
  const Pattern older = take(1_MiB);
  write(device(), stream(), older, slowly);
  {
    const Capture abandoned(stream());
    give(older);
  }
  const Stream other = new_stream();
  allocator->trim();
  const Pattern next = take(1_MiB, other);
  write(device(), other, next);
  drain(device());
  check(device(), other, next);
  give(next, other);
}

TEST_P(Capturing, AGraphGetsNoBlockThatEarlierWorkStillUses) {
  const Pattern older = take(1_MiB);
  write(device(), stream(), older, slowly);
  give(older);
  Capture capture(stream());
  const Pattern result = take(1_MiB);
  write(device(), stream(), result);
  const Stream other = new_stream();
  ok(cudaGraphLaunch(instantiate(capture.end()).get(), other));
  drain(device());
  check(device(), stream(), result);
  give(result);
}

TEST_P(Capturing, OtherStreamsAndThreadsCarryOnInEachMode) {
  const auto carry_on = [&] {
    const Stream other = new_stream();
    for (const Path path : both_paths) use_briefly(3_MiB, via(path, other));
    other.synchronize();
    allocator->trim();
    std::ignore = stats();
    const auto short_lived = subject().make();
    short_lived->deallocate(short_lived->allocate(1_KiB, other), 1_KiB, other);
  };
  for (const auto mode : every_mode) {
    use_briefly(3_MiB, stream());
    Capture capture(stream(), mode);
    carry_on();
    EXPECT_TRUE(capture.valid());
    std::jthread(carry_on).join();
    EXPECT_TRUE(capture.valid());
  }
}

TEST_P(Capturing, ABlockFreedOnTheLegacyStreamLeavesABlockingStreamsCaptureValid) {
  const Stream legacy = Stream::legacy(device());
  const RawStream blocking = raw_stream(cudaStreamDefault);
  for (const Path path : both_paths) {
    const Pattern older = take(1_MiB, via(path, legacy));
    use_briefly(1_MiB, via(path, legacy));
    Capture capture(blocking.get());
    give(older, via(path, legacy));
    use_briefly(1_MiB, blocking.get());
    ok(cudaGraphLaunch(instantiate(capture.end()).get(), blocking.get()));
    drain(device());
  }
}

TEST_P(Capturing, BranchesOfOneGraphShareNoBlock) {
  const Stream branch = new_stream();
  Capture capture(stream());
  const Pattern shared = take(1_MiB);
  write(device(), stream(), shared);
  branch.wait(Event(stream()));
  allocator->use_on(shared.pointer, branch);
  check(device(), branch, shared);
  const Pattern side = take(1_MiB, branch);
  write(device(), branch, side);
  give(side, branch);
  give(shared);
  const Pattern main = take(1_MiB);
  EXPECT_NE(main.pointer, side.pointer);
  EXPECT_NE(main.pointer, shared.pointer);
  give(main);
  stream().wait(Event(branch));
  replay_among_canaries(instantiate(capture.end()), 1_MiB);
}

TEST_P(Capturing, RunningOutOfMemoryLeavesTheCaptureValid) {
  remake("limit=64MiB");
  use_briefly(30_MiB, stream());
  Capture capture(stream());
  EXPECT_THROW(take(65_MiB), OutOfMemory);
  use_briefly(60_MiB, stream());
  ok(cudaGraphLaunch(instantiate(capture.end()).get(), stream()));
}

TEST_P(Capturing, AFullDeviceLeavesTheCaptureValid) {
  if (subject().host_visible) GTEST_SKIP() << "this strategy does not fill the device";
  if (!simulated()) GTEST_SKIP() << "a real device cannot be filled to its last byte at will";
  use_briefly(30_MiB, stream());
  const auto crowd = crowd_device(0);
  const Capture capture(stream());
  EXPECT_THROW(take(100_MiB), OutOfMemory);
  EXPECT_TRUE(capture.valid());
}

TEST(ACapture, SurvivesEveryUseOfTheLegacyStreamThatWouldRuinIt) {
  QUARRY_NEEDS_GPUS(1);
  const Context standard = Context::create(0, cudaStreamLegacy);
  standard.set_allocator("pool");
  const auto buffer = standard.allocate<int>(1000);
  const RawStream blocking = raw_stream(cudaStreamDefault);
  const Capture capture(blocking.get());
  EXPECT_THROW(standard.synchronize(), Unsupported);
  EXPECT_THROW(buffer.fill(7), Unsupported);
  EXPECT_THROW(std::ignore = buffer.to_host(), Unsupported);
  EXPECT_THROW(Event{standard.stream()}, Unsupported);
  EXPECT_TRUE(capture.valid());
}

TEST(ACapture, SurvivesEveryUseOfAnEventThatWouldRuinIt) {
  QUARRY_NEEDS_GPUS(1);
  const Stream stream = Stream::create(0);
  const Stream other = Stream::create(0);
  const Event finished(other);
  finished.synchronize();
  const Busy busy(other);
  const Event unfinished(other);
  const Capture capture(stream);
  const Event captured(stream);
  EXPECT_THROW(std::ignore = captured.done(), Unsupported);
  EXPECT_THROW(std::ignore = Timer(stream).elapsed(), Unsupported);
  EXPECT_THROW(stream.wait(unfinished), Unsupported);
  EXPECT_THROW(Stream::legacy(0).wait(captured), Unsupported);
  stream.wait(finished);
  EXPECT_TRUE(capture.valid());
}

TEST_P(Capturing, AContextAndItsBuffersWork) {
  Capture capture(stream());
  {
    const Context context = new_context();
    const auto buffer = context.allocate<int>(1000);
    const Pattern pattern = fresh_pattern(buffer);
    write(device(), context.stream(), pattern);
    check(device(), context.stream(), pattern);
  }
  replay_among_canaries(instantiate(capture.end()), 4000);
}

}  // namespace
}  // namespace quarry::test
