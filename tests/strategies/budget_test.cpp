#include <atomic>
#include <random>
#include <thread>
#include <vector>

#include <quarry/raw.hpp>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/eventually.hpp"
#include "harness/wrapper.hpp"

namespace quarry::test {
namespace {

using ::testing::AllOf;
using ::testing::Not;

TEST_P(EveryStrategy, ABudgetHasItsOwnLimitAndStatistics) {
  const Pattern outside = take(1_MiB);
  const auto budget = make_budget(allocator, 1000);
  void* first = budget->allocate(600, stream());
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, budget->allocate(401, stream())),
              AllOf(HasSubstr("from budget"), HasSubstr("a limit of 1000 B")));
  void* second = budget->allocate(400, stream().get());
  EXPECT_EQ(stats().live_bytes, 1_MiB + 1000);
  EXPECT_EQ(stats().allocations, 3U);

  budget->deallocate(first, 600, stream());
  budget->set_limit(500);
  EXPECT_THROW(std::ignore = budget->allocate(101, stream()), OutOfMemory);
  const Stats own = budget->stats();
  EXPECT_TRUE(own.live_bytes == 400 && own.reserved_bytes == 400 && own.peak_live_bytes == 1000);
  budget->deallocate(second, 400, stream());
  give(outside);
}

TEST_P(EveryGpuStrategy, WhatAGraphHoldsCountsAgainstItsBudget) {
  const auto budget = make_budget(allocator, 10_MiB);
  const auto capture_a_temporary = [&] {
    Capture capture(stream());
    budget->deallocate(budget->allocate(6_MiB, stream()), 6_MiB, stream());
    if (subject().asynchronous() && !subject().host_visible) {  // It reuses the first one.
      budget->deallocate(budget->allocate(5_MiB, stream()), 5_MiB, stream());
    }
    return capture.end();
  };
  Graph graph = capture_a_temporary();
  EXPECT_EQ(budget->stats().live_bytes, 6_MiB);
  EXPECT_EQ(stats().live_bytes, 6_MiB);
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, capture_a_temporary()), HasSubstr("graphs hold"));

  graph.reset();
  EXPECT_TRUE(eventually([&] {
    budget->trim();
    return budget->stats().live_bytes == 0;
  }));
  budget->deallocate(budget->allocate(10_MiB, stream()), 10_MiB, stream());
}

TEST_P(EveryGpuStrategy, ABudgetThatIsShortTakesBackWhatItsOwnBudgetsHoldBack) {
  const auto tenant = make_budget(allocator, 10_MiB);
  const auto query = make_budget(tenant, 10_MiB);
  const Stream reader = new_stream();
  const Pattern block = fresh_pattern(query->allocate(6_MiB, stream()), 6_MiB);
  query->use_on(block.pointer, reader);
  reader.wait(Event(stream()));
  write(device(), reader, block, slowly);
  query->deallocate(block.pointer, 6_MiB, stream());
  tenant->deallocate(tenant->allocate(6_MiB, stream()), 6_MiB, stream());
}

TEST_P(EveryStrategy, EndingABudgetOrItsContextDoesNotTrimTheParent) {
  std::size_t reserved = 0;
  {
    const Context ctx = new_context();
    ctx.set_allocator(make_budget(ctx.allocator(), 1_GiB));
    std::ignore = ctx.allocate<char>(10_MiB);
    ctx.allocator()->trim();
    reserved = stats().reserved_bytes;
  }
  EXPECT_EQ(stats().reserved_bytes, reserved);
  EXPECT_EQ(reserved >= 10_MiB, subject().caches);
}

TEST_P(EveryStrategy, AnAllocatorOnAnotherNamesTheLimitThatWasMet) {
  remake("limit=64MiB");
  for (const auto& outer : {make_budget(make_budget(allocator, 9_GiB), 9_GiB),
                            std::shared_ptr<Allocator>(std::make_shared<Wrapper>(allocator))}) {
    outer->set_limit(9_GiB);
    EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, outer->allocate(65_MiB, stream())),
                AllOf(HasSubstr("a limit of 64.00 MiB"), Not(HasSubstr("a limit of 9"))));
    EXPECT_EQ(outer->stats().peak_live_bytes, 0U);
  }
}

TEST_P(EveryGpuStrategy, ABudgetKeepsAGraphsTemporaryAfterItsOwnEnd) {
  Capture capture(stream());
  {
    const auto budget = make_budget(allocator, 1_GiB);
    const Pattern temporary = fresh_pattern(budget->allocate(1_MiB, stream()), 1_MiB);
    write(device(), stream(), temporary);
    budget->deallocate(temporary.pointer, 1_MiB, stream());
  }
  Graph graph = capture.end();
  const Pattern canary = take(1_MiB);
  write(device(), stream(), canary);
  ok(cudaGraphLaunch(instantiate(graph).get(), stream()));
  EXPECT_TRUE(holds(device(), stream(), canary));
  give(canary);
  graph.reset();
  EXPECT_TRUE(trims_to_nothing());
}

TEST_P(EveryStrategy, ABudgetsHandlerIsAskedWhenTheParentIsShort) {
  remake("limit=64MiB");
  const auto budget = make_budget(allocator, 1_GiB);
  void* cached = budget->allocate(40_MiB, stream());
  budget->set_out_of_memory_handler([&](std::size_t /*bytes*/) {
    if (cached == nullptr) return false;
    budget->deallocate(std::exchange(cached, nullptr), 40_MiB, stream());
    return true;
  });
  void* block = budget->allocate(40_MiB, stream());
  EXPECT_EQ(cached, nullptr);
  EXPECT_THROW(std::ignore = budget->allocate(40_MiB, stream()), OutOfMemory);
  budget->deallocate(block, 40_MiB, stream());
}

TEST_P(EveryStrategy, ABudgetHoldsNoFreedBlockBackFromItsParent) {
  remake("limit=64MiB");
  const Context ctx = new_context();
  ctx.set_allocator(make_budget(allocator, 48_MiB));
  for (int round = 0; round < 3; ++round) {
    EXPECT_TRUE(detail::free_raw_later(allocate_raw(ctx, 40_MiB)));
    EXPECT_EQ(stats().live_bytes, 0U);
  }
}

TEST(Budget, TheLastToEndFreesWhatItsParentHeldBack) {
  const auto parent = make_allocator(Device::host(), "pool");
  {
    const Context ctx = Context::create(Device::host());
    ctx.set_allocator(make_budget(parent, 1_GiB));
    EXPECT_TRUE(detail::free_raw_later(allocate_raw(ctx, 16_MiB)));
  }
  parent->deallocate(parent->allocate(16_MiB, nullptr), 16_MiB, nullptr);
  EXPECT_EQ(parent->stats().reserved_bytes, 16_MiB);
}

TEST_P(EveryStrategy, ABudgetCanBeFilledWithAnAlignedBlock) {
  const auto budget = make_budget(allocator, 1_MiB);
  budget->deallocate(budget->allocate(1_MiB, stream(), 4_KiB), 1_MiB, stream());
  EXPECT_EQ(budget->stats().peak_live_bytes, 1_MiB);
}

TEST(Budget, CountsOnlyTheFreesThatACheckingParentAccepts) {
  const auto parent = make_allocator(Device::host(), "pool:check");
  std::vector<Misuse::Kind> misuses;
  parent->set_misuse_handler([&](const Misuse& misuse) { misuses.push_back(misuse.kind); });
  const auto budget = make_budget(parent, 1_MiB);
  void* kept = budget->allocate(1000, nullptr);
  void* twice = budget->allocate(500, nullptr);
  for (int time = 0; time < 2; ++time) budget->deallocate(twice, 500, nullptr);
  EXPECT_EQ(budget->stats().live_bytes, 1000U);
  budget->deallocate(kept, 10, nullptr);
  EXPECT_EQ(budget->stats().live_bytes, 0U);
  EXPECT_EQ(misuses, (std::vector{Misuse::Kind::double_free, Misuse::Kind::wrong_size}));
}

TEST(Budget, IsNeverPassedHoweverManyThreadsRaceForIt) {
  constexpr std::size_t limit = 64_KiB;
  const auto budget = make_budget(make_allocator(Device::host(), "pool"), limit);
  std::atomic<std::size_t> held{0};
  std::atomic<int> refused{0};
  const auto race = [&](unsigned seed) {
    std::minstd_rand random(seed);
    const Stream stream = Stream::create(Device::host());
    for (int turn = 0; turn < 3000; ++turn) try {
        const std::size_t bytes = 1 + random() % (limit / 2);
        void* block = budget->allocate(bytes, stream);
        EXPECT_LE(held += bytes, limit);
        if (turn % 4 == 0) std::this_thread::yield();
        held -= bytes;
        budget->deallocate(block, bytes, stream);
      } catch (const OutOfMemory&) {
        ++refused;
      }
  };
  {
    std::vector<std::jthread> threads;
    for (unsigned seed = 1; seed <= 8; ++seed) threads.emplace_back(race, seed);
  }
  EXPECT_GT(refused, 0);
  EXPECT_LE(budget->stats().peak_live_bytes, limit);
  // Room that the threads have left behind is not lost.
  budget->deallocate(budget->allocate(limit, nullptr), limit, nullptr);
}

TEST(Budget, NeedsAParent) { EXPECT_THROW(std::ignore = make_budget(nullptr, 1), InvalidArgument); }

}  // namespace
}  // namespace quarry::test
