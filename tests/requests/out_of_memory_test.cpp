// Limits, and the steps that an allocation takes before it fails.

#include <stdexcept>
#include <thread>
#include <vector>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/host_heap.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

using ::testing::AllOf;

TEST_P(EveryStrategy, NeverReservesPastItsLimitAndWorksAfterRefusing) {
  remake("limit=64MiB");
  EXPECT_EQ(allocator->limit(), 64_MiB);
  std::vector<Pattern> blocks;
  EXPECT_THROW(while (blocks.size() < 100) blocks.push_back(take(4_MiB - 4_KiB)), OutOfMemory);
  EXPECT_GE(blocks.size(), 14U);
  EXPECT_LE(stats().peak_reserved_bytes, 64_MiB);
  EXPECT_EQ(stats().allocations, blocks.size());
  for (const Pattern& block : blocks) give(block);
  use_briefly(4_MiB, stream());
}

TEST_P(EveryStrategy, ServesSmallBlocksUnderASmallLimit) {
  remake("limit=4MiB");
  use_briefly(1_KiB, stream());
  EXPECT_THROW(take(5_MiB), OutOfMemory);
}

TEST_P(EveryStrategy, FollowsALimitThatIsSetAndLiftedLater) {
  const Pattern block = take(64_MiB);
  allocator->set_limit(32_MiB);
  EXPECT_THROW(take(64_MiB), OutOfMemory);
  EXPECT_EQ(stats().live_bytes, 64_MiB);
  allocator->set_limit(std::nullopt);
  give(take(64_MiB));
  give(block);
}

TEST_P(EveryStrategy, GivesUpItsCacheToStayWithinItsLimit) {
  for (const Path path : both_paths) {
    remake("limit=1GiB");
    give(take(512_MiB, via(path, stream())), via(path, stream()));
    give(take(768_MiB, via(path, stream())), via(path, stream()));
    EXPECT_LE(stats().peak_reserved_bytes, 1_GiB);
  }
}

TEST_P(EveryStrategy, TakesWhatIdleAndFinishedStreamsAndThreadsHaveCached) {
  remake("limit=128MiB");
  const Stream idle = new_stream();
  give(take(60_MiB, idle), idle);
  std::jthread([&] {
    const Stream own = new_stream();
    give(take(60_MiB, own), own);
  }).join();
  give(take(120_MiB));
}

TEST_P(EveryGpuStrategy, GetsAnotherAllocatorsCacheOnAFullDevice) {
  if (subject().host_visible) GTEST_SKIP() << "this strategy does not fill the device";
  const auto other = make_allocator(device(), "pool");
  default_allocator(device())->trim();  // Other tests may have left it a cache.
  const auto crowd = crowd_device(1_GiB);
  other->deallocate(other->allocate(512_MiB, stream()), 512_MiB, stream());
  give(take(768_MiB));
  EXPECT_EQ(other->stats().reserved_bytes, 0U);

  other->deallocate(other->allocate(768_MiB, stream()), 768_MiB, stream());
  EXPECT_EQ(stats().reserved_bytes, 0U);

  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, take(2_GiB)), HasSubstr("2.00 GiB"));
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  use_briefly(1_MiB, stream());
}

TEST_P(EveryStrategy, LeavesOtherAllocatorsCachesAloneWhenOnlyItsOwnLimitIsInTheWay) {
  const auto other = make_allocator(device(), "pool");
  other->deallocate(other->allocate(1_MiB, stream()), 1_MiB, stream());
  remake("limit=64MiB");
  EXPECT_THROW(take(65_MiB), OutOfMemory);
  EXPECT_GT(other->stats().reserved_bytes, 0U);
}

TEST_P(EveryStrategy, SaysWhereTheMemoryWentAndWhatToDo) {
  remake("limit=128MiB");
  const Pattern block = [&] {
    const Label model("model");
    const Label weights("weights");
    return take(30_MiB);
  }();
  try {
    take(120_MiB);
    ADD_FAILURE() << "nothing was thrown";
  } catch (const OutOfMemory& error) {
    EXPECT_EQ(error.requested_bytes(), 120_MiB);
    EXPECT_THAT(error.what(),
                AllOf(HasSubstr(format_size(120_MiB)), HasSubstr(format_size(30_MiB)),
                      HasSubstr(format_size(128_MiB)), HasSubstr(device().to_string()),
                      HasSubstr("live"), HasSubstr("reserved"), HasSubstr("free"),
                      HasSubstr("limit"), HasSubstr("model/weights")));
  }
  give(block);
}

TEST_P(EveryStrategy, TriesAgainForAsLongAsTheHandlerFreesSomething) {
  remake("limit=128MiB");
  std::vector<Pattern> spare{take(30_MiB), take(30_MiB), take(30_MiB)};
  allocator->set_out_of_memory_handler([&](std::size_t bytes) {
    EXPECT_EQ(bytes, 120_MiB);
    if (spare.empty()) return false;
    give(spare.back());
    spare.pop_back();
    return true;
  });
  give(take(120_MiB));
  EXPECT_TRUE(spare.empty());
}

TEST_P(EveryStrategy, AsksTheHandlerOnlyAsALastResort) {
  remake("limit=128MiB");
  int calls = 0;
  allocator->set_out_of_memory_handler([&](std::size_t /*bytes*/) { return ++calls < 0; });
  give(take(60_MiB));
  give(take(120_MiB));
  EXPECT_EQ(calls, 0);
  EXPECT_THROW(take(129_MiB), OutOfMemory);
  EXPECT_EQ(calls, 1);
  allocator->set_out_of_memory_handler({});
  EXPECT_THROW(take(129_MiB), OutOfMemory);
  EXPECT_EQ(calls, 1);
}

TEST_P(EveryStrategy, LetsTheHandlerUseTheAllocatorOrThrow) {
  remake("limit=64MiB");
  allocator->set_out_of_memory_handler([&](std::size_t /*bytes*/) -> bool {
    use_briefly(1_KiB, stream());
    allocator->trim();
    allocator->set_out_of_memory_handler([&](std::size_t /*bytes*/) {
      allocator->set_limit(std::nullopt);
      return true;
    });
    throw std::domain_error("from the handler");
  });
  EXPECT_THROW(take(65_MiB), std::domain_error);
  give(take(65_MiB));
}

TEST_P(EveryStrategy, RefusesTheHandlersOwnRequestWithoutAskingItAgain) {
  remake("limit=64MiB");
  const auto budget = make_budget(allocator, 1_GiB);
  int calls = 0;
  const auto ask_for_scratch = [&](std::size_t /*bytes*/) {
    ++calls;
    EXPECT_THROW(std::ignore = budget->allocate(100_MiB, stream()), OutOfMemory);
    return false;
  };
  allocator->set_out_of_memory_handler(ask_for_scratch);
  EXPECT_THROW(take(100_MiB), OutOfMemory);
  EXPECT_EQ(calls, 1);

  // Each handler's request leads to the other handler, but not back to itself.
  budget->set_out_of_memory_handler(ask_for_scratch);
  EXPECT_THROW(take(100_MiB), OutOfMemory);
  EXPECT_EQ(calls, 3);
}

TEST_P(EveryStrategy, FreesWithTheDeviceAndTheHostHeapExhausted) {
  const Stream other = new_stream();
  const Stream unseen = new_stream();
  std::vector<Pattern> blocks(40);
  for (Pattern& block : blocks) block = take(64_KiB);
  allocator->use_on(blocks.front().pointer, other);
  write(device(), stream(), blocks);
  other.wait(Event(stream()));
  unseen.wait(Event(stream()));
  {
    const auto crowd = simulated() ? crowd_device(0) : nullptr;
    const std::array<StreamRef, 4> streams{stream(), stream().get(), unseen, unseen.get()};
    const FailingHostAllocation exhausted(1, FailingHostAllocation::Afterwards::stays_exhausted);
    for (std::size_t i = 0; i < blocks.size(); ++i) give(blocks[i], streams.at(i % 4));
  }
  EXPECT_EQ(stats().deallocations, blocks.size());
  use_briefly(1_MiB, other);
}

}  // namespace
}  // namespace quarry::test
