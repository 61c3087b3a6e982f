// Who holds the memory, and the peaks.

#include <barrier>
#include <thread>

#include <quarry/quarry.h>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/host_heap.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

TEST_P(EveryStrategy, ListsWhoHoldsMemoryNowAndWhoHeldItAtThePeak) {
  const auto labelled = [&](const char* name, std::size_t bytes) {
    const Label label(name);
    return take(bytes);
  };
  const Pattern plain = take(10);
  const Pattern weights = labelled("weights", 1000);
  give(labelled("early", 2000));
  give(labelled("scratch", 3000));
  const Pattern more = labelled("weights", 500);
  EXPECT_THAT(allocator->holders(),
              ElementsAre(FieldsAre("weights", 1500, 2, 1000), FieldsAre("", 10, 1, 10),
                          FieldsAre("scratch", 0, 0, 3000)));
  allocator->reset_peaks();
  for (const Pattern& block : {plain, weights, more}) give(block);
  EXPECT_THAT(allocator->holders(),
              ElementsAre(FieldsAre("weights", 0, 0, 1500), FieldsAre("", 0, 0, 10)));
}

TEST_P(EveryStrategy, ResetsItsPeaksToThePresentValues) {
  const Pattern kept = take(1_KiB);
  give(take(100_MiB));
  allocator->trim();
  allocator->reset_peaks();
  EXPECT_EQ(stats().peak_live_bytes, 1_KiB);
  EXPECT_EQ(stats().peak_reserved_bytes, stats().reserved_bytes);
  EXPECT_LT(stats().peak_reserved_bytes, 100_MiB);
  give(take(1_KiB));
  EXPECT_EQ(stats().peak_live_bytes, 2_KiB);
  give(kept);
}

TEST(Holders, AreForgottenOnceTheyHoldNothing) {
  const auto pool = make_allocator(Device::host(), "pool");
  const std::ptrdiff_t before = live_host_blocks();
  for (int request = 0; request < 10'000; ++request) {
    const Label label("request " + std::to_string(request));
    pool->deallocate(pool->allocate(64, nullptr), 64, nullptr);
  }
  EXPECT_LT(live_host_blocks() - before, 100);
}

TEST(Holders, OfWhichARefusalNamesTheLargestWithoutListingTheOthers) {
  constexpr std::size_t labels = 5003;  // A prime, so the sizes below all differ.
  const auto budget = make_budget(make_allocator(Device::host(), "pool"), 16_MiB);
  std::vector<void*> by_size(labels + 1);
  for (std::size_t index = 0; index < labels; ++index) {
    const std::size_t bytes = index * 1000 % labels + 1;
    const Label label("a label that is too long for a short string: " + std::to_string(bytes));
    by_size[bytes] = budget->allocate(bytes, nullptr);
  }
  for (std::size_t bytes = labels; bytes > 0; --bytes) {
    if (bytes % 1000 == 0) {
      const std::size_t before = host_allocations();
      const std::string message = QUARRY_MESSAGE(OutOfMemory, budget->allocate(17_MiB, nullptr));
      EXPECT_LT(host_allocations() - before, 200U);
      std::size_t at = 0;
      for (std::size_t rank = 0; rank < 6; ++rank) {
        at = message.find(": " + std::to_string(bytes - rank) + '"', at);
        EXPECT_EQ(at != std::string::npos, rank < 5) << message;
      }
    }
    budget->deallocate(by_size[bytes], bytes, nullptr);
  }
}

TEST(Holders, HaveLabelsThatEndInAnyOrderAndOnAnyThread) {
  const auto pool = make_allocator(Device::host(), "pool");
  const auto present_label = [&] {
    void* block = pool->allocate(64, nullptr);
    const std::string label = pool->holders().front().label;
    pool->deallocate(block, 64, nullptr);
    return label;
  };
  auto job = std::make_unique<Label>("job");
  auto phase = std::make_unique<Label>("load");
  EXPECT_EQ(present_label(), "job/load");
  phase = std::make_unique<Label>("train");
  EXPECT_EQ(present_label(), "job/train");
  std::jthread([&] { job.reset(); }).join();
  EXPECT_EQ(present_label(), "train");
  phase.reset();
  EXPECT_EQ(present_label(), "");
}

TEST(Peak, StaysExactAsIdleThreadsAreParkedAndWakeUp) {
  constexpr int threads = 40;
  const auto budget = make_budget(make_allocator(Device::host(), "pool"), 1_MiB);
  std::barrier turn(threads + 1);
  std::vector<std::jthread> idle(threads);
  for (std::jthread& thread : idle) {
    thread = std::jthread([&] {
      void* block = budget->allocate(1000, nullptr);
      turn.arrive_and_wait();
      turn.arrive_and_wait();
      budget->deallocate(block, 1000, nullptr);
    });
  }
  turn.arrive_and_wait();
  std::vector<void*> blocks(1000);
  for (void*& block : blocks) block = budget->allocate(100, nullptr);
  EXPECT_EQ(budget->stats().peak_live_bytes, 140'000U);
  EXPECT_THROW(std::ignore = budget->allocate(1_MiB - 139'999, nullptr), OutOfMemory);
  turn.arrive_and_wait();
  idle.clear();
  budget->deallocate(budget->allocate(1_MiB - 100'000, nullptr), 1_MiB - 100'000, nullptr);
  EXPECT_EQ(budget->stats().peak_live_bytes, 1_MiB);
  for (void* block : blocks) budget->deallocate(block, 100, nullptr);
}

TEST(Holders, CanBeNamedAndListedFromC) {
  const std::shared_ptr<Allocator> previous = Context::host().allocator();
  ASSERT_EQ(quarry_set_allocator(QUARRY_HOST, "pool"), QUARRY_SUCCESS);
  void* block = nullptr;
  quarry_push_label("outer");
  quarry_push_label("inner");
  quarry_allocate(QUARRY_HOST, 100, nullptr, &block);
  EXPECT_EQ(quarry_pop_label() + quarry_pop_label(), QUARRY_SUCCESS);
  EXPECT_EQ(quarry_pop_label(), QUARRY_INVALID_ARGUMENT);

  std::vector<Holder> seen;
  const auto list = [&] {
    seen.clear();
    return quarry_visit_holders(
        QUARRY_HOST,
        [](void* data, const char* label, uint64_t bytes, uint64_t blocks, uint64_t at_peak) {
          static_cast<std::vector<Holder>*>(data)->push_back({label, bytes, blocks, at_peak});
        },
        &seen);
  };
  EXPECT_EQ(list(), QUARRY_SUCCESS);
  EXPECT_THAT(seen, ElementsAre(FieldsAre("outer/inner", 100, 1, 100)));
  quarry_free(block, nullptr);
  EXPECT_EQ(quarry_reset_peaks(QUARRY_HOST) + list(), QUARRY_SUCCESS);
  EXPECT_TRUE(seen.empty());
  Context::host().set_allocator(previous);
}

}  // namespace
}  // namespace quarry::test
