// When the pool waits, and which CUDA calls it makes. Only the simulated runtime can tell.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <random>
#include <set>
#include <vector>

#include <quarry/detail/frameworks.hpp>
#include <quarry/quarry.hpp>

#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "pool/model.hpp"
#include "pool/placement/policy.hpp"
#include "pool/pool.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

std::size_t host_waits() {
  return sim::calls("cuEventSynchronize") + sim::calls("cuStreamSynchronize") +
         sim::calls("cuCtxSynchronize") + sim::calls("cudaFree") + sim::calls("cuMemFree");
}

/// Allocates a block, queues a write to it, and frees it.
void* use(Allocator& pool, std::size_t bytes, StreamRef stream) {
  void* pointer = pool.allocate(bytes, stream);
  write(0, stream, {pointer, bytes, 1});
  pool.deallocate(pointer, bytes, stream);
  return pointer;
}

class PoolPolicy : public ::testing::Test {
 protected:
  std::shared_ptr<Allocator> pool = make_allocator(0, "pool");
  Stream first = Stream::create(0);
  Stream second = Stream::create(0);
};

TEST_F(PoolPolicy, ReusesABlockOnItsStreamWithNoEvent) {
  void* pointer = use(*pool, 4_MiB, first);
  for (int round = 0; round < 100; ++round) EXPECT_EQ(use(*pool, 4_MiB, first), pointer);
  EXPECT_EQ(sim::calls("cuEventRecord"), 0U);
}

TEST_F(PoolPolicy, MakesOneCudaCallARequestOnAFrameworksDefaultStream) {
  const Stream stream =
      framework_stream(detail::Framework::pytorch, 0, nullptr, detail::StreamLifetime::unknown);
  use(*pool, 4_KiB, stream);
  const std::size_t before = sim::calls();
  pool->deallocate(pool->allocate(4_KiB, stream), 4_KiB, stream);
  EXPECT_EQ(sim::calls(), before + 2);
}

TEST_F(PoolPolicy, KeepsAFrameworksSmallBlocksOnTheFastPathBesideAnotherStreamsIdleMemory) {
  const auto pytorchs = [](const Stream& stream) {
    return framework_stream(detail::Framework::pytorch, 0, stream,
                            detail::StreamLifetime::outlives_its_blocks);
  };
  const std::array streams{pytorchs(first), pytorchs(second)};
  use(*pool, 600_MiB, streams[0]);
  std::vector<std::pair<void*, std::size_t>> live{{pool->allocate(1200_MiB, streams[1]), 1200_MiB}};
  while (live.size() < 64) live.emplace_back(pool->allocate(512_KiB, streams[1]), 512_KiB);
  for (int request = 0; request < 5000; ++request) {
    const Stream& stream = streams.at(request / 100 % 2);
    pool->deallocate(pool->allocate(1_KiB, stream), 1_KiB, stream);
  }
  EXPECT_LT(static_cast<detail::Pool&>(*pool).work().slow_requests, 100U);
  for (const auto& [pointer, bytes] : live) pool->deallocate(pointer, bytes, streams[1]);
}

TEST_F(PoolPolicy, PutsMediumBlocksBetweenLargeOnesOnlyUnderATightLimit) {
  for (const std::size_t limit : {16_GiB, 24_GiB}) {
    pool = make_allocator(0, "pool");
    pool->set_limit(limit);
    std::vector<void*> large(15_GiB / 6_MiB);
    for (void*& block : large) block = pool->allocate(6_MiB, first);
    std::set<void*> holes;
    for (std::size_t index = 0; index < large.size(); index += 2) {
      holes.insert(large[index]);
      pool->deallocate(std::exchange(large[index], nullptr), 6_MiB, first);
    }
    std::vector<void*> medium(8);
    for (void*& block : medium) block = pool->allocate(3_MiB, first);
    const auto is_in_a_hole = [&](void* block) { return holes.contains(block); };
    EXPECT_EQ(std::ranges::count_if(medium, is_in_a_hole), limit == 16_GiB ? 4 : 0) << limit;
    for (void* block : medium) pool->deallocate(block, 3_MiB, first);
    for (void* block : large) pool->deallocate(block, 6_MiB, first);
  }
}

TEST_F(PoolPolicy, RecordsOneEventForEachFreeOnABareStream) {
  const RawStream bare = raw_stream();
  for (int round = 0; round < 10; ++round) use(*pool, 4_MiB, bare.get());
  EXPECT_EQ(sim::calls("cuEventRecord"), 10U);
  EXPECT_EQ(sim::calls("cuEventCreate"), 1U);
}

TEST_F(PoolPolicy, RecordsNoEventOnABareStreamThatIsPromisedToLast) {
  const RawStream bare = raw_stream();
  pool = make_allocator(0, "pool:lasting_streams,limit=64MiB");
  for (int round = 0; round < 10; ++round) use(*pool, 64_MiB, bare.get());
  EXPECT_EQ(sim::calls("cuEventRecord"), 0U);
  use(*pool, 64_MiB, second);  // The simulator reports a race if this does not follow `bare`.
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 1U);
  pool = nullptr;
}

TEST_F(PoolPolicy, WaitsOnlyForABusyStreamThatHasARangeWhichFits) {
  pool->set_limit(96_MiB);
  const Stream third = Stream::create(0);
  void* small = pool->allocate(32_MiB, first);
  void* large = use(*pool, 64_MiB, second);
  write(0, first, {small, 32_MiB, 1});
  pool->deallocate(small, 32_MiB, first);
  EXPECT_EQ(use(*pool, 64_MiB, third), large);
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 1U);
}

TEST_F(PoolPolicy, WaitsForTheBusyStreamWithTheOldestWorkAndKeepsToIt) {
  pool->set_limit(128_MiB);
  const Stream third = Stream::create(0);
  void* of_first = use(*pool, 64_MiB, first);
  void* of_second = pool->allocate(64_MiB, second);
  const Busy newer_work(second);
  pool->deallocate(of_second, 64_MiB, second);
  std::array<void*, 2> blocks{};
  for (void*& block : blocks) block = pool->allocate(32_MiB, third);
  EXPECT_EQ(blocks[0], of_first);
  third.synchronize();
  EXPECT_TRUE(newer_work.still());
  for (void* block : blocks) pool->deallocate(block, 32_MiB, third);
}

TEST_F(PoolPolicy, LetsAConsumerOverlapItsProducerAgainAfterTheyHadToWait) {
  pool->set_limit(1_GiB);
  for (const Stream& stream : {first, second}) use(*pool, 1_GiB, stream);
  sim::finish_work();
  constexpr std::size_t items = 100;
  std::size_t waits = 0;
  std::deque<Event> consumed;
  for (std::size_t item = 0; item < 2 * items; ++item) {
    if (item == items) waits = sim::calls("cuStreamWaitEvent");
    void* pointer = pool->allocate(64_MiB, first);
    write(0, first, {pointer, 64_MiB, 1});
    second.wait(Event(first));
    check(0, second, {pointer, 64_MiB, 1});
    pool->deallocate(pointer, 64_MiB, second);
    consumed.emplace_back(second);
    if (item >= 4) consumed[item - 4].synchronize();
  }
  EXPECT_EQ(sim::calls("cuStreamWaitEvent") - waits, items);  // Those of the program itself.
}

TEST_F(PoolPolicy, LosesNothingWhenAnyCallFailsWhileItMovesChunks) {
  pool->set_limit(64_MiB);
  const std::size_t mappings = sim::usage().mappings;
  bool has_failed = true;
  for (std::size_t call = 1; has_failed; ++call) {
    std::array<void*, 4> blocks{};
    for (void*& block : blocks) block = pool->allocate(16_MiB, first);
    for (void* block : {blocks[0], blocks[2]}) pool->deallocate(block, 16_MiB, first);
    {
      const sim::FailingCall failing(call, cudaErrorUnknown);
      try {
        pool->deallocate(pool->allocate(32_MiB, first), 32_MiB, first);
      } catch (const CudaError&) {
        ASSERT_NE(failing.failed(), "");
      }
      has_failed = !failing.failed().empty();
    }
    use(*pool, 32_MiB, first);
    for (void* block : {blocks[1], blocks[3]}) pool->deallocate(block, 16_MiB, first);
    pool->trim();
    ASSERT_EQ(pool->stats().reserved_bytes, 0U) << "call " << call;
    ASSERT_EQ(sim::usage().mappings, mappings);
  }
}

TEST_F(PoolPolicy, KeepsABoundedNumberOfAliasesWhenRequestsNeverRepeat) {
  pool->set_limit(1100_MiB);
  std::mt19937 random(1);
  std::vector<std::pair<void*, std::size_t>> blocks;
  for (int step = 0; step < 6000; ++step) {
    const std::size_t bytes = 8_MiB + random() % 120_MiB;
    while (pool->stats().live_bytes + bytes > 1_GiB) {
      const auto [pointer, size] = detail::pop_any(blocks, random);
      pool->deallocate(pointer, size, first);
    }
    blocks.emplace_back(pool->allocate(bytes, first), bytes);
  }
  constexpr std::size_t most_mapped = 34 * 1100_MiB;
  EXPECT_GT(pool->stats().moved_bytes, most_mapped);
  EXPECT_LE(sim::usage().mappings * 4_MiB, most_mapped);
  EXPECT_LE(sim::usage().address_ranges, detail::policy.aliases + 64);
  for (const auto& [pointer, bytes] : blocks) pool->deallocate(pointer, bytes, first);
}

TEST_F(PoolPolicy, TakesFinishedMemoryBeforeItGrows) {
  void* pointer = use(*pool, 64_MiB, first);
  sim::finish_work();
  EXPECT_EQ(use(*pool, 64_MiB, second), pointer);
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 0U);
}

TEST_F(PoolPolicy, GrowsBeforeItMakesAStreamWait) {
  use(*pool, 256_MiB, first);
  use(*pool, 256_MiB, second);
  EXPECT_EQ(pool->stats().reserved_bytes, 512_MiB);
  EXPECT_EQ(sim::calls("cuStreamWaitEvent") + host_waits(), 0U);
}

TEST_F(PoolPolicy, GivesEachBusyStreamMemoryOfItsOwnHoweverMuchThatTakes) {
  const std::array streams{first, second, Stream::create(0), Stream::create(0)};
  for (int round = 0; round < 3; ++round) {
    for (const Stream& stream : streams) use(*pool, 1_GiB, stream);
  }
  EXPECT_EQ(pool->stats().reserved_bytes, 4_GiB);
  EXPECT_EQ(sim::calls("cuStreamWaitEvent") + host_waits(), 0U);
}

TEST_F(PoolPolicy, AtItsLimitMakesTheStreamWaitAndNotTheHost) {
  pool->set_limit(64_MiB);
  void* pointer = use(*pool, 64_MiB, first);
  EXPECT_EQ(use(*pool, 64_MiB, second), pointer);
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 1U);
  EXPECT_EQ(host_waits(), 0U);
}

TEST_F(PoolPolicy, PassesSeizedMemoryOnFromABareStreamOnlyAfterItsFirstUser) {
  pool->set_limit(64_MiB);
  const RawStream bare = raw_stream();
  use(*pool, 64_MiB, first);
  void* kept = pool->allocate(8_MiB, bare.get());
  use(*pool, 56_MiB, second);  // The simulator reports a race if this does not follow `first`.
  EXPECT_EQ(sim::calls("cuStreamWaitEvent"), 2U);
  pool->deallocate(kept, 8_MiB, bare.get());
}

TEST_F(PoolPolicy, GetsAtTheCacheOfAStreamThatIsNeverIdle) {
  use(*pool, 256_MiB, first);
  void* forces_a_look = pool->allocate(8_MiB, second);
  sim::finish_work();
  use(*pool, 1_MiB, first);
  const std::size_t reserved = pool->stats().reserved_bytes;
  use(*pool, 200_MiB, second);
  EXPECT_EQ(pool->stats().reserved_bytes, reserved);
  pool->deallocate(forces_a_look, 8_MiB, second);
}

TEST_F(PoolPolicy, AtItsLimitHoldsBackAProducerThatRunsFarAheadOfItsConsumer) {
  pool->set_limit(96_MiB);
  for (int round = 0; round < 500; ++round) {
    void* pointer = pool->allocate(8_MiB, first);
    write(0, first, {pointer, 8_MiB, 1});
    second.wait(Event(first));
    check(0, second, {pointer, 8_MiB, 1});
    pool->deallocate(pointer, 8_MiB, second);
  }
  EXPECT_EQ(host_waits(), 0U);
  EXPECT_EQ(mismatches(0), 0U);
}

TEST_F(PoolPolicy, StopsPassingMemoryBetweenStreamsThatAlternateAtEveryBlock) {
  for (int round = 0; round < 2000; ++round) {
    for (const Stream& stream : {first, second}) {
      pool->deallocate(pool->allocate(6_MiB, stream), 6_MiB, stream);
    }
  }
  EXPECT_LT(sim::calls("cuEventRecord"), 100U);
  EXPECT_LE(pool->stats().reserved_bytes, 16_MiB);
}

TEST_F(PoolPolicy, MovesChunksWithoutWaitingOrUnmapping) {
  pool->set_limit(64_MiB);
  std::array<void*, 4> blocks{};
  for (void*& block : blocks) block = pool->allocate(16_MiB, first);
  for (void* block : {blocks[0], blocks[2]}) {
    write(0, first, {block, 16_MiB, 2});
    pool->deallocate(block, 16_MiB, first);
  }
  use(*pool, 32_MiB, first);
  EXPECT_EQ(sim::calls("cuMemUnmap") + host_waits(), 0U);
  for (void* block : {blocks[1], blocks[3]}) pool->deallocate(block, 16_MiB, first);
}

TEST_F(PoolPolicy, UnmapsAnAliasOnlyAfterItsLastKernel) {
  pool->set_limit(64_MiB);
  std::array<void*, 4> blocks{};
  for (void*& block : blocks) block = pool->allocate(16_MiB, first);
  for (void* block : {blocks[0], blocks[2]}) pool->deallocate(block, 16_MiB, first);
  use(*pool, 32_MiB, first);
  // With the chunks live again at home, no free memory leads to the stream that is still busy.
  blocks[0] = pool->allocate(16_MiB, first);
  blocks[2] = pool->allocate(16_MiB, first);
  const std::size_t mappings = sim::usage().mappings;
  pool->trim();
  EXPECT_EQ(mappings - sim::usage().mappings, 32_MiB / 2_MiB);
  for (void* block : blocks) pool->deallocate(block, 16_MiB, first);
}

TEST_F(PoolPolicy, TrimsTheTailOfAnAliasThatAShorterBlockHasTakenOver) {
  const std::size_t before = sim::bytes_in_use(0);
  pool->set_limit(256_MiB);
  std::array<void*, 16> blocks{};
  for (void*& block : blocks) block = pool->allocate(16_MiB, first);
  for (std::size_t i = 0; i < blocks.size(); i += 2) pool->deallocate(blocks.at(i), 16_MiB, first);
  void* aliased = use(*pool, 128_MiB, first);
  ASSERT_EQ(pool->allocate(30_MiB, first), aliased);
  pool->trim();
  EXPECT_EQ(pool->stats().reserved_bytes, 158_MiB);
  EXPECT_EQ(sim::bytes_in_use(0) - before, 158_MiB);
  write(0, first, {aliased, 30_MiB, 2});
  pool->deallocate(aliased, 30_MiB, first);
  use(*pool, 128_MiB, first);
  for (std::size_t i = 1; i < blocks.size(); i += 2) pool->deallocate(blocks.at(i), 16_MiB, first);
}

TEST_F(PoolPolicy, JoinsTheLastFreeChunksToTheLastOfItsRoom) {
  const Stream pytorchs =
      framework_stream(detail::Framework::pytorch, 0, nullptr, detail::StreamLifetime::unknown);
  pool->set_limit(1_GiB);
  std::vector<void*> small(100);  // Their class is too small to be asked before step 6.
  for (void*& block : small) block = pool->allocate(1_MiB, pytorchs);
  void* kept = pool->allocate(880_MiB, pytorchs);
  for (void* block : small) pool->deallocate(block, 1_MiB, pytorchs);
  use(*pool, 140_MiB, pytorchs);
  EXPECT_EQ(host_waits() + sim::calls("cuMemRelease"), 0U);
  pool->deallocate(kept, 880_MiB, pytorchs);
}

TEST_F(PoolPolicy, MakesTheLegacyStreamWaitForNoneWhileABlockingOneCaptures) {
  pool->set_limit(64_MiB);
  use(*pool, 64_MiB, first);
  const RawStream blocking = raw_stream(cudaStreamDefault);
  const Capture capture(blocking.get());
  pool->deallocate(pool->allocate(64_MiB, cudaStreamLegacy), 64_MiB, cudaStreamLegacy);
  pool->trim();
  EXPECT_EQ(pool->stats().reserved_bytes, 0U);
  EXPECT_TRUE(capture.valid());
}

TEST_F(PoolPolicy, FindsTheCacheOfACapturingStreamWhenMemoryIsShort) {
  pool->set_limit(64_MiB);
  use(*pool, 64_MiB, first);
  Capture capture(first);
  use(*pool, 64_MiB, first);
  EXPECT_TRUE(capture.valid());
}

}  // namespace
}  // namespace quarry::test
