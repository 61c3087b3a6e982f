// Graphs that share their temporaries.

#include <algorithm>
#include <optional>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/eventually.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

class PooledGraphs : public Conformance {
 protected:
  // A budget counts what a graph held until the request or the trim after the graph's end.
  void TearDown() override {
    if (allocator != nullptr) {
      drain(device());
      EXPECT_TRUE(comes_to_hold(0));
    }
    Conformance::TearDown();
  }

  /// A graph of `pool` that does what `body` queues on `on`.
  template <class Body>
  static Executable graph_of(const GraphPool& pool, StreamRef on, const Body& body) {
    Capture capture(on);
    pool.add_capture(on);
    body();
    return instantiate(capture.end());
  }

  Executable graph_with_temporary(const GraphPool& pool, std::size_t bytes) const {
    return graph_of(pool, stream(), [&] { use_briefly(bytes, stream()); });
  }

  void launch(const Executable& graph) const { ok(cudaGraphLaunch(graph.get(), stream())); }

  /// Makes `allocator` a budget, whose live bytes are exactly what its graphs hold.
  void use_budget(std::size_t limit = 1_GiB) { allocator = make_budget(allocator, limit); }

  bool comes_to_hold(std::size_t bytes) const {
    return eventually([&] {
      allocator->trim();
      return stats().live_bytes == bytes;
    });
  }
};

/// For the tests of how much is shared. Under `check`, nothing is.
class SharingGraphs : public PooledGraphs {};

std::vector<Subject> unchecked_subjects() {
  std::vector<Subject> subjects = subjects_on(0);
  std::erase_if(subjects, [](const Subject& subject) { return subject.checked; });
  return subjects;
}

INSTANTIATE_TEST_SUITE_P(EveryGpuStrategy, PooledGraphs, ::testing::ValuesIn(subjects_on(0)),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(EveryGpuStrategy, SharingGraphs, ::testing::ValuesIn(unchecked_subjects()),
                         ::testing::PrintToStringParamName());

bool overlap(const Pattern& a, const Pattern& b) {
  const auto start = [](const Pattern& each) {
    return reinterpret_cast<std::size_t>(each.pointer);
  };
  return start(a) < start(b) + b.bytes && start(b) < start(a) + a.bytes;
}

TEST_P(SharingGraphs, FortyHoldOneTemporaryWhicheverStreamsTheyWereCapturedOn) {
  const GraphPool pool(allocator);
  std::vector<Executable> graphs;
  for (int index = 0; index < 40; ++index) {
    const Stream own = new_stream();
    const StreamRef on = via(both_paths.at(index % 2), own);
    graphs.push_back(graph_of(pool, on, [&] { use_briefly(8_MiB, on); }));
  }
  allocator->trim();
  EXPECT_EQ(stats().live_bytes, 0U);
  EXPECT_GE(stats().reserved_bytes, 8_MiB);
  EXPECT_LE(stats().reserved_bytes, 32_MiB);  // The least that `async` reserves.
  for (const Executable& graph : graphs) launch(graph);
}

TEST_P(SharingGraphs, SmallerTemporariesAreCutFromALargerOne) {
  use_budget();
  const GraphPool pool(allocator);
  const Executable large = graph_with_temporary(pool, 12_MiB);
  const Executable parts = graph_of(pool, stream(), [&] {
    const std::array blocks{take(2_MiB), take(7_MiB), take(3_MiB)};
    write(device(), stream(), blocks);
    check(device(), stream(), blocks);
    for (const Pattern& block : blocks) give(block);
    use_briefly(12_MiB, stream());
  });
  EXPECT_EQ(stats().live_bytes, 12_MiB);
  launch(parts);
  launch(large);
}

TEST_P(SharingGraphs, GrowingOnesHoldWhatTheyWouldWithNoPoolOrJustWhatWasExpected) {
  use_budget();
  for (const std::size_t expected : {std::size_t{0}, 11_MiB}) {
    for (const bool is_one_graph : {false, true}) {
      const GraphPool pool(allocator, expected);
      std::vector<Executable> graphs;
      graphs.push_back(graph_of(pool, stream(), [&] {
        use_briefly(10_MiB, stream());
        if (is_one_graph) use_briefly(11_MiB, stream());
      }));
      if (!is_one_graph) graphs.push_back(graph_with_temporary(pool, 11_MiB));
      EXPECT_EQ(stats().live_bytes, expected != 0 ? expected : 21_MiB);
      graphs.clear();
      EXPECT_TRUE(comes_to_hold(0));
    }
  }
}

TEST_P(SharingGraphs, RandomOnesHoldNoMoreThanWithNoPool) {
  use_budget();
  const auto held = [&](unsigned seed, bool is_pooled) {
    std::mt19937 random(seed);
    const GraphPool pool(allocator);
    std::vector<Graph> graphs;
    for (unsigned index = 0; index <= seed % 3; ++index) {
      Capture capture(stream());
      if (is_pooled) pool.add_capture(stream());
      std::vector<Pattern> live;
      for (int step = 0; step < 20 || !live.empty(); ++step) {
        if (step < 20 && (live.empty() || random() % 2 == 0)) {
          live.push_back(take((1 + random() % 16) * 256_KiB));
        } else {
          std::swap(live.at(random() % live.size()), live.back());
          give(live.back());
          live.pop_back();
        }
      }
      graphs.push_back(capture.end());
    }
    const std::size_t bytes = stats().live_bytes;
    graphs.clear();
    EXPECT_TRUE(comes_to_hold(0));
    return bytes;
  };
  for (unsigned seed = 0; seed < 6; ++seed) EXPECT_LE(held(seed, true), held(seed, false)) << seed;
}

TEST_P(SharingGraphs, TheExpectedBytesAreTakenOnce) {
  use_budget();
  const GraphPool pool(allocator, 8_MiB);
  const Executable graph = graph_of(pool, stream(), [&] {
    for (const Pattern& block : {take(8_MiB), take(2_MiB)}) give(block);
  });
  EXPECT_EQ(stats().live_bytes, 10_MiB);
}

TEST_P(SharingGraphs, SmallBlocksUseALargePieceRatherThanBeRefused) {
  use_budget(10_MiB);
  const GraphPool pool(allocator, 10_MiB);
  const Executable first = graph_of(pool, stream(), [&] {
    for (const Pattern& block : {take(8_MiB), take(1_KiB)}) give(block);
  });
  launch(graph_of(pool, stream(), [&] {
    std::array<Pattern, 10> blocks;
    for (Pattern& block : blocks) block = take(1_MiB);
    write(device(), stream(), blocks);
    check(device(), stream(), blocks);
    EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, take(1_KiB)), HasSubstr("graph's pool has no idle"));
    for (const Pattern& block : blocks) give(block);
  }));
}

TEST_P(SharingGraphs, OutputsThatAreFreedOutsideCapturesAreSharedLikeTemporaries) {
  use_budget();
  const GraphPool pool(allocator);
  std::vector<Executable> graphs;
  for (int index = 0; index < 5; ++index) {
    Pattern output;
    graphs.push_back(
        graph_of(pool, stream(), [&] { write(device(), stream(), output = take(4_MiB)); }));
    graphs.push_back(graph_of(pool, stream(), [&] { check(device(), stream(), output); }));
    give(output);
    drain(device());
  }
  EXPECT_EQ(stats().live_bytes, 4_MiB);
  for (const Executable& graph : graphs) launch(graph);
}

TEST_P(SharingGraphs, TemporariesInTurnShareOnABareStreamAndOnJoinedBranches) {
  use_budget();
  const GraphPool pool(allocator);
  const Stream branch = new_stream();
  const Executable graph = graph_of(pool, stream(), [&] {
    for (int round = 0; round < 3; ++round) {
      use_briefly(4_MiB, stream().get());

      const Pattern block = take(4_MiB);
      write(device(), stream(), block);
      branch.wait(Event(stream()));
      allocator->use_on(block.pointer, branch);
      check(device(), branch, block);
      give(block);
      stream().wait(Event(branch));

      const Stream other = new_stream();
      other.wait(Event(stream()));
      use_briefly(4_MiB, other.get());
      stream().wait(Event(other));
    }
  });
  EXPECT_EQ(stats().live_bytes, 4_MiB);
  launch(graph);
}

TEST_P(SharingGraphs, ACaptureThatIsAddedAgainAfterAnotherStillShares) {
  use_budget();
  const GraphPool pool(allocator);
  const Executable earlier = graph_with_temporary(pool, 4_MiB);
  const Stream other = new_stream();
  const Capture first(stream(), cudaStreamCaptureModeRelaxed);
  const Capture second(other, cudaStreamCaptureModeRelaxed);
  for (const Stream* each : {&stream(), &other, &stream()}) pool.add_capture(*each);
  use_briefly(4_MiB, stream());
  EXPECT_EQ(stats().live_bytes, 4_MiB);
}

TEST_P(SharingGraphs, AParentsPoolServesEachBudgetFromMemoryThatItCounts) {
  const std::shared_ptr<Allocator> parent = allocator;
  const GraphPool pool(parent);
  std::vector<Executable> graphs;
  for (int budget = 0; budget < 2; ++budget) {
    allocator = make_budget(parent, 4_MiB);
    for (int index = 0; index < 3; ++index) graphs.push_back(graph_with_temporary(pool, 4_MiB));
    EXPECT_EQ(stats().live_bytes, 4_MiB);
  }
  graphs.clear();
  allocator = parent;
}

TEST_P(SharingGraphs, ABudgetCountsTheSharedMemoryOnceAndRefusesOnlyWhatDoesNotFit) {
  use_budget(11_MiB);
  const GraphPool pool(allocator);
  const std::array graphs{graph_with_temporary(pool, 5_MiB), graph_with_temporary(pool, 5_MiB),
                          graph_with_temporary(pool, 6_MiB), graph_with_temporary(pool, 4_MiB)};
  EXPECT_EQ(stats().live_bytes, 11_MiB);
  const Capture capture(stream());
  pool.add_capture(stream());
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, take(7_MiB)), HasSubstr("graphs hold 11.00 MiB"));
  EXPECT_TRUE(capture.valid());
}

TEST_P(SharingGraphs, MemoryGoesBackWithTheLastGraphThatUsesIt) {
  use_budget();
  const GraphPool pool(allocator);
  Executable first = graph_with_temporary(pool, 4_MiB);
  Executable second = graph_with_temporary(pool, 3_MiB);
  first.reset();
  allocator->trim();
  EXPECT_EQ(stats().live_bytes, 4_MiB);
  launch(second);
  second.reset();
  drain(device());
  EXPECT_TRUE(comes_to_hold(0));
  launch(graph_with_temporary(pool, 4_MiB));
  drain(device());
  EXPECT_TRUE(comes_to_hold(0));
}

TEST_P(SharingGraphs, ASmallOutputTakesNoRoomFromALargeTemporary) {
  use_budget();
  const GraphPool pool(allocator);
  std::vector<Pattern> outputs;
  std::vector<Executable> graphs;
  for (int index = 0; index < 16; ++index) {
    graphs.push_back(graph_of(pool, stream(), [&] {
      outputs.push_back(take(1_KiB));
      use_briefly(8_MiB, stream());
    }));
  }
  EXPECT_EQ(stats().live_bytes, 8_MiB + 16_KiB);
  for (const Pattern& output : outputs) give(output);
  graphs.clear();
  EXPECT_TRUE(comes_to_hold(0));
}

TEST_P(SharingGraphs, ReplacingAGraphAndItsOutputAgainAndAgainTakesNoMoreMemory) {
  use_budget();
  const GraphPool pool(allocator);
  const Executable lasting = graph_with_temporary(pool, 8_MiB);
  for (int round = 0; round < 20; ++round) {
    Pattern output;
    launch(graph_of(pool, stream(), [&] { write(device(), stream(), output = take(4_MiB)); }));
    check(device(), stream(), output);
    give(output);
    drain(device());
    ASSERT_TRUE(eventually([&] {
      allocator->trim();
      return stats().allocations - stats().deallocations == 1;  // Only the shared memory is left.
    }));
  }
  EXPECT_EQ(stats().live_bytes, 8_MiB);
}

TEST_P(PooledGraphs, AnOutputGoesToNoLaterGraphWhileItOrTheGraphThatFreedItLives) {
  const GraphPool pool(allocator);
  Pattern output;
  const Executable producer = graph_of(pool, stream(), [&] {
    use_briefly(4_MiB, stream());
    write(device(), stream(), output = take(4_MiB));
  });
  const Executable unrelated = graph_with_temporary(pool, 4_MiB);
  const Executable consumer = graph_of(pool, stream(), [&] {
    check(device(), stream(), output);
    give(output);
  });
  const Executable latest = graph_of(pool, stream(), [&] {
    const std::array blocks{take(4_MiB), take(4_MiB)};
    write(device(), stream(), blocks);
    for (const Pattern& block : blocks) give(block);
  });
  for (const Executable* graph : {&producer, &unrelated, &latest, &consumer}) launch(*graph);
}

TEST_P(PooledGraphs, ABlockFromBeforeAddCaptureSurvivesEveryOtherGraph) {
  const GraphPool pool(allocator);
  const Executable earlier = graph_with_temporary(pool, 4_MiB);
  Capture capture(stream());
  const Pattern output = take(4_MiB);
  pool.add_capture(stream());
  write(device(), stream(), output);
  launch(instantiate(capture.end()));
  launch(earlier);
  check(device(), stream(), output);
  give(output);
}

TEST_P(PooledGraphs, ABufferFromBeforeTheCaptureKeepsItsContentsWhenItMovesThere) {
  const Context context = new_context();
  const GraphPool pool(allocator);
  const Executable earlier = graph_with_temporary(pool, 16_MiB);
  for (const bool grows : {true, false}) {
    Buffer<char> buffer = context.allocate<char>(2_MiB);
    buffer.reserve(3_MiB);
    Pattern contents = fresh_pattern(buffer);
    write(device(), stream(), contents);
    launch(
        graph_of(pool, stream(), [&] { grows ? buffer.reserve(8_MiB) : buffer.shrink_to_fit(); }));
    launch(earlier);
    contents.pointer = buffer.data();
    EXPECT_TRUE(holds(device(), stream(), contents));
  }
}

TEST_P(SharingGraphs, ATemporaryThatGrowsStaysInThePoolButAnEarlierOutputLeavesIt) {
  use_budget();
  const Context context = new_context();
  const GraphPool pool(allocator);
  Buffer<char> output;
  const Executable first =
      graph_of(pool, stream(), [&] { output = context.allocate<char>(2_MiB); });
  const Executable second = graph_with_temporary(pool, 16_MiB);
  const Executable third =
      graph_of(pool, stream(), [&] { context.allocate<char>(2_MiB).reserve(4_MiB); });
  EXPECT_EQ(stats().live_bytes, 18_MiB);
  const Executable fourth = graph_of(pool, stream(), [&] { output.reserve(4_MiB); });
  EXPECT_EQ(stats().live_bytes, 22_MiB);
}

TEST_P(PooledGraphs, AnOutputThatIsFreedBesideACaptureDoesNotGoToThatCapture) {
  const GraphPool pool(allocator);
  Pattern output;
  const Executable producer = graph_of(pool, stream(), [&] { output = take(4_MiB); });
  const Stream other = new_stream();
  const Capture capture(other, cudaStreamCaptureModeRelaxed);
  pool.add_capture(other);
  check(device(), other, output);
  give(output);
  stream().synchronize();
  const Pattern temporary = take(4_MiB, other);
  EXPECT_FALSE(overlap(temporary, output));
  give(temporary, other);
}

TEST_P(PooledGraphs, AnOutputThatWorkStillReadsGoesToNoGraphAndNoStream) {
  for (const bool segment_lasts : {true, false}) {
    const GraphPool pool(allocator);
    Executable lasting = graph_with_temporary(pool, 4_MiB);
    Pattern output;
    launch(graph_of(pool, stream(), [&] { write(device(), stream(), output = take(4_MiB)); }));
    if (!segment_lasts) lasting.reset();
    drain(device());
    check(device(), stream(), output, slowly);
    give(output);

    const Stream other = new_stream();
    use_briefly(4_MiB, other);
    ok(cudaGraphLaunch(graph_of(pool, other, [&] { use_briefly(4_MiB, other); }).get(), other));
    EXPECT_EQ(mismatches(device()), 0U);
  }
}

TEST_P(PooledGraphs, BranchesOfOneGraphShareNoBlock) {
  const GraphPool pool(allocator);
  const Executable earlier = graph_with_temporary(pool, 16_MiB);
  const Stream branch = new_stream();
  for (const Path path : both_paths) {
    launch(graph_of(pool, stream(), [&] {
      const Pattern shared = take(2_MiB);
      write(device(), stream(), shared);
      branch.wait(Event(stream()));
      allocator->use_on(shared.pointer, branch);
      check(device(), branch, shared);
      const Pattern side = take(2_MiB, via(path, branch));
      write(device(), branch, side);
      give(side, via(path, branch));
      give(shared);
      const Pattern main = take(2_MiB, via(path, stream()));
      EXPECT_FALSE(overlap(main, side) || overlap(main, shared));
      give(main);
      stream().wait(Event(branch));
    }));
  }
}

TEST_P(PooledGraphs, ANewStreamWithAnOldHandleGetsNoTemporaryOfTheOldStream) {
  const GraphPool pool(allocator);
  launch(graph_of(pool, stream(), [&] {
    const Event start(stream());
    std::array<Pattern, 2> blocks;
    for (Pattern& block : blocks) {
      const RawStream branch = raw_stream();
      ok(cudaStreamWaitEvent(branch.get(), start.get()));
      write(device(), branch.get(), block = take(2_MiB, branch.get()));
      give(block, branch.get());
      ok(cudaStreamWaitEvent(stream(), raw_event(branch.get()).get()));
    }
    EXPECT_FALSE(overlap(blocks[0], blocks[1]));
  }));
}

TEST_P(PooledGraphs, CapturesThatOverlapInTimeShareNoLiveBlock) {
  const GraphPool pool(allocator);
  const Stream other = new_stream();
  Capture first(stream(), cudaStreamCaptureModeRelaxed);
  pool.add_capture(stream());
  use_briefly(8_MiB, stream());
  const Pattern early = take(2_MiB);
  Capture second(other, cudaStreamCaptureModeRelaxed);
  pool.add_capture(other);
  const Pattern of_second = take(2_MiB, other);
  pool.add_capture(stream());  // It does nothing: that graph is in the pool already.
  const Pattern late = take(2_MiB);
  EXPECT_FALSE(overlap(early, of_second) || overlap(late, of_second) || overlap(early, late));
  give(early);
  give(late);
  give(of_second, other);
}

TEST_P(PooledGraphs, RandomGraphsGiveRightResultsInAnyOrderAmongOtherBlocks) {
  std::mt19937 random(1);
  const auto below = [&](std::size_t bound) { return std::size_t{random()} % bound; };
  std::optional<GraphPool> pool(allocator);
  const auto random_graph = [&] {
    const StreamRef on = via(both_paths.at(below(2)), stream());
    return graph_of(*pool, on, [&] {
      std::vector<Pattern> live;
      for (int step = 0; step < 8 || !live.empty(); ++step) {
        if (step < 8 && (live.empty() || below(2) == 0)) {
          const std::size_t bytes = 4 * (1 + below(below(2) == 0 ? 1_KiB : 512_KiB));
          const std::size_t alignment = default_alignment << below(4);
          live.push_back(fresh_pattern(allocator->allocate(bytes, on, alignment), bytes));
          EXPECT_EQ(reinterpret_cast<std::size_t>(live.back().pointer) % alignment, 0U);
          write(device(), on, live.back());
        } else {
          std::swap(live.at(below(live.size())), live.back());
          check(device(), on, live.back());
          give(live.back(), on);
          live.pop_back();
        }
      }
    });
  };
  std::array<Executable, 6> graphs;
  for (int round = 0; round < 30; ++round) graphs.at(round < 6 ? round : below(6)) = random_graph();
  pool.reset();
  allocator->trim();
  const Pattern canary = take(2_MiB);
  write(device(), stream(), canary);
  for (int round = 0; round < 12; ++round) launch(graphs.at(below(6)));
  check(device(), stream(), canary);
  give(canary);
}

TEST_P(PooledGraphs, ThreadsCaptureAndEndGraphsOfOnePoolAtOnce) {
  const GraphPool pool(allocator);
  std::array<Executable, 3> graphs;
  std::vector<std::jthread> threads;
  for (Executable& graph : graphs) {
    threads.emplace_back([&] {
      const Stream own = new_stream();
      for (int round = 0; round < 20; ++round) {
        Capture capture(own, cudaStreamCaptureModeThreadLocal);
        pool.add_capture(own);
        const Pattern lasting = take(1_MiB + 1_KiB, own);
        write(device(), own, lasting);
        use_briefly(2_MiB, own);
        check(device(), own, lasting);
        give(lasting, own);
        graph = instantiate(capture.end());
      }
    });
  }
  threads.clear();
  for (const Executable& graph : graphs) launch(graph);
}

/// The steps that graph pools take to find room for the requests of `body`.
template <class Body>
std::size_t search_steps(const Body& body) {
  ::testing::internal::CaptureStderr();
  set_log_level("trace");
  body();
  set_log_level("error");
  std::istringstream lines(::testing::internal::GetCapturedStderr());
  std::size_t steps = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.find("graph pool looked") == std::string::npos) continue;
    steps += std::stoul(line.substr(line.rfind(' ')));
  }
  return steps;
}

TEST(AGraphPool, SearchesNoLongerAmongManyGraphsOrTemporariesThanAmongFew) {
  QUARRY_NEEDS_GPUS(1);
  const Context context = Context::create(0);
  const Stream& stream = context.stream();
  const auto allocator = context.allocator();

  const auto steps_to_replace_one_of = [&](std::size_t count) {
    const GraphPool pool(allocator);
    std::vector<Buffer<char>> outputs(count);
    std::vector<Graph> graphs(count);
    const auto replace = [&](std::size_t index) {
      outputs[index] = {};
      stream.synchronize();
      Capture capture(stream);
      pool.add_capture(stream);
      const Buffer<char> temporary = context.allocate<char>(8_MiB);
      outputs[index] = context.allocate<char>(600_KiB + index % 7 * 1_KiB);
      graphs[index] = capture.end();
    };
    for (std::size_t index = 0; index < count; ++index) replace(index);
    return search_steps([&] { replace(0); });
  };
  EXPECT_EQ(steps_to_replace_one_of(10), 2U);
  EXPECT_EQ(steps_to_replace_one_of(200), 2U);

  const GraphPool pool(allocator);
  const Capture capture(stream);
  pool.add_capture(stream);
  const auto use_temporary = [&] {
    void* pointer = allocator->allocate(300_KiB, stream.get());
    write(0, stream, {pointer, 4, 1});
    allocator->deallocate(pointer, 300_KiB, stream.get());
  };
  for (int index = 0; index < 200; ++index) use_temporary();
  EXPECT_EQ(search_steps(use_temporary), 1U);
}

TEST(AGraphPool, SaysThatACaptureWasInvalidated) {
  QUARRY_NEEDS_GPUS(1);
  const auto tolerated = tolerate_violations();
  const Context context = Context::create(0);
  const GraphPool pool(context.allocator());
  const Capture capture(context.stream());
  EXPECT_NE(cudaStreamSynchronize(context.stream()), cudaSuccess);
  cudaGetLastError();
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, pool.add_capture(context.stream())),
              HasSubstr("invalidated"));
}

TEST(AGraphPool, RejectsWhatCannotBeInIt) {
  EXPECT_THROW(GraphPool(nullptr), InvalidArgument);
  const GraphPool on_host(make_allocator(Device::host(), "pool"));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, on_host.add_capture(Stream::create(Device::host()))),
              HasSubstr("host device has no graphs"));

  QUARRY_NEEDS_GPUS(1);
  const Context context = Context::create(0);
  const GraphPool pool(context.allocator());
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, pool.add_capture(context.stream())),
              HasSubstr("not being captured"));
  const Capture capture(context.stream());
  EXPECT_THROW(on_host.add_capture(context.stream()), InvalidArgument);
  pool.add_capture(context.stream());
  EXPECT_THAT(
      QUARRY_MESSAGE(InvalidArgument, GraphPool(context.allocator()).add_capture(context.stream())),
      HasSubstr("another pool"));
  EXPECT_TRUE(capture.valid());
}

}  // namespace
}  // namespace quarry::test
