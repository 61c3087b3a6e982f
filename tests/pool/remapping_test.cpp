// Programs whose requests never repeat, for which the pool gives free chunks new home addresses.

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "pool/pool.hpp"
#include "pool/service.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

class PoolMoves : public ::testing::Test {
 protected:
  PoolMoves() {
    service.warm_up();
    EXPECT_GE(static_cast<detail::Pool&>(*service.pool).work().aliases, detail::policy.aliases);
  }

  void TearDown() override {
    service.free_all();
    service.pool->trim();
    EXPECT_EQ(service.pool->stats().reserved_bytes, 0U);
    EXPECT_EQ(sim::usage().mappings, before.mappings);
    EXPECT_EQ(mismatches(0), 0U);
  }

  /// An earlier test's graph may have left memory for the next trim to collect.
  static sim::Usage usage_after_a_trim() {
    make_allocator(0, "pool")->trim();
    return sim::usage();
  }

  sim::Usage before = usage_after_a_trim();
  Service service{0};
};

// The simulator reports it if a mapping is undone under queued work.
TEST_F(PoolMoves, WaitForNoQueuedWorkAndUnmapTheOldHomesAfterIt) {
  {
    const Busy busy(service.stream);
    const std::size_t moved = service.moved_bytes();
    while (service.moved_bytes() < moved + 2 * Service::limit) service.request();
    EXPECT_TRUE(busy.still());
  }
  const std::size_t unmaps = sim::calls("cuMemUnmap");
  sim::finish_work();
  const std::size_t moved = service.moved_bytes();
  while (service.moved_bytes() < moved + Service::limit) service.request();
  EXPECT_GT(sim::calls("cuMemUnmap") - unmaps, Service::limit / 8_MiB);
}

TEST_F(PoolMoves, GiveWayToAliasesWhileTheStreamNeverCatchesUp) {
  const std::size_t moved = service.moved_bytes();
  const std::size_t aliases = sim::calls("cuMemAddressReserve");
  while (service.moved_bytes() < moved + 24 * Service::limit) service.request();
  EXPECT_GT(sim::calls("cuMemAddressReserve"), aliases + 30);
}

TEST_F(PoolMoves, RetireTheAliasesThatAreNotUsedAgain) {
  const std::size_t chunks = sim::calls("cuMemMap");
  while (sim::calls("cuMemMap") < chunks + (2 * detail::policy.alias_lifetime)) {
    service.request();
    sim::finish_work();
  }
  EXPECT_GT(sim::calls("cuMemAddressFree"), detail::policy.aliases / 4);
  EXPECT_LE(sim::usage().address_ranges - before.address_ranges, detail::policy.aliases + 2);
}

TEST_F(PoolMoves, GetTheirOldHomesBackInATrim) {
  service.free_all();
  service.pool->trim();
  const std::size_t reservations = sim::calls("cuMemAddressReserve");
  const std::size_t moved = service.moved_bytes();
  constexpr std::size_t rounds = 120;  // The old homes come to more than the pool's addresses.
  for (std::size_t round = 0; round < rounds; ++round) {
    void* freed = service.pool->allocate(48_MiB, service.stream);
    void* between = service.pool->allocate(16_MiB, service.stream);
    service.pool->deallocate(freed, 48_MiB, service.stream);
    service.pool->deallocate(service.pool->allocate(500_MiB, service.stream), 500_MiB,
                             service.stream);
    service.pool->deallocate(between, 16_MiB, service.stream);
    service.pool->trim();
  }
  EXPECT_EQ(service.moved_bytes() - moved, rounds * 48_MiB);
  EXPECT_EQ(sim::calls("cuMemAddressReserve"), reservations);
}

TEST_F(PoolMoves, KeepEachBlockIntactOnOwnedAndBareStreams) {
  const RawStream bare = raw_stream();
  const Stream other = Stream::create(0);
  const std::array<StreamRef, 3> streams{service.stream, other, bare.get()};
  for (std::size_t step = 0; step < 300; ++step) {
    const std::size_t bytes = service.make_room();
    const StreamRef stream = streams.at(step % streams.size());
    const Pattern block{service.pool->allocate(bytes, stream), bytes, ++service.serial};
    write(0, stream, block);
    check(0, stream, block);
    service.pool->deallocate(block.pointer, bytes, stream);
    service.request();
    if (step % 16 == 0) sim::finish_work();
  }
}

TEST_F(PoolMoves, LoseNothingWhenAnyCallFails) {
  std::size_t failures = 0;
  for (std::size_t step = 0; step < 1000; ++step) {
    const std::size_t bytes = service.make_room();
    sim::finish_work();
    try {
      const sim::FailingCall failing(1 + (step % 23), cudaErrorUnknown);
      service.blocks.push_back({service.pool->allocate(bytes, service.stream), bytes, 1});
    } catch (const CudaError&) {
      ++failures;
      continue;
    }
    write(0, service.stream, service.blocks.back());
  }
  EXPECT_GT(failures, 100U);
}

TEST(PoolAfterMoves, GivesNoChunkToAnIdleAliasAndAnotherBlock) {
  const auto pool = make_allocator(0, "pool");
  const Stream stream = Stream::create(0);
  std::array<void*, 4> blocks{};
  for (void*& block : blocks) block = pool->allocate(16_MiB, stream);
  for (void* block : {blocks[0], blocks[2]}) pool->deallocate(block, 16_MiB, stream);
  pool->deallocate(pool->allocate(32_MiB, stream), 32_MiB, stream);

  // The alias's chunks move into the first huge block. The second gets their old homes unmapped.
  const Pattern huge{pool->allocate(1_GiB, stream), 1_GiB, 1};
  write(0, stream, huge);
  std::array<void*, 3> row{};
  for (void*& block : row) block = pool->allocate(64_MiB, stream);
  pool->deallocate(row[1], 64_MiB, stream);
  sim::finish_work();
  void* second_huge = pool->allocate(1_GiB, stream);
  const std::array at_old_homes{pool->allocate(16_MiB, stream), pool->allocate(16_MiB, stream)};
  ASSERT_THAT(at_old_homes, ::testing::UnorderedElementsAre(blocks[0], blocks[2]));
  for (void* block : {blocks[0], blocks[2]}) pool->deallocate(block, 16_MiB, stream);

  const Pattern again{pool->allocate(32_MiB, stream), 32_MiB, 2};
  write(0, stream, again);
  EXPECT_TRUE(holds(0, stream, huge));
  for (const Pattern& block : {huge, again}) pool->deallocate(block.pointer, block.bytes, stream);
  for (void* block : {row[0], row[2]}) pool->deallocate(block, 64_MiB, stream);
  pool->deallocate(second_huge, 1_GiB, stream);
  for (void* block : {blocks[1], blocks[3]}) pool->deallocate(block, 16_MiB, stream);
}

TEST(PoolAfterMoves, UnmapsTheOldHomesWhenItEndsAfterAReset) {
  in_child([] {
    const std::size_t mappings = sim::usage().mappings;
    {
      const auto pool = make_allocator(0, "pool");
      const Stream stream = Stream::create(0);
      void* freed = pool->allocate(96_MiB, stream);
      std::ignore = pool->allocate(16_MiB, stream);
      pool->deallocate(freed, 96_MiB, stream);
      std::ignore = pool->allocate(1_GiB, stream);
      ASSERT_EQ(pool->stats().moved_bytes, 96_MiB);
      ASSERT_EQ(cudaDeviceReset(), cudaSuccess);
    }
    EXPECT_EQ(sim::usage().mappings, mappings);
  });
}

/// Whether a loop of `requests` comes to map nothing for ten rounds in a row, within `rounds`.
bool settles(Service& service, int requests, int rounds) {
  for (int quiet_rounds = 0; quiet_rounds < 10; --rounds) {
    if (rounds == 0) return false;
    const std::size_t moved = service.moved_bytes();
    service.random.seed(1);
    for (int step = 0; step < requests; ++step) service.request();
    service.free_all();
    quiet_rounds = service.moved_bytes() == moved ? quiet_rounds + 1 : 0;
  }
  return true;
}

TEST(HostPoolLoop, SettlesOnAliasesAlthoughItsFirstRoundsMoveMuch) {
  Service service(Device::host());
  EXPECT_TRUE(settles(service, 100, 30));
  EXPECT_GT(service.moved_bytes(), 4 * Service::limit);
}

TEST(HostPoolLoop, SettlesAlthoughTheProgramWasNoLoopAtFirst) {
  Service service(Device::host());
  service.warm_up();
  service.free_all();
  EXPECT_TRUE(settles(service, 30, 2000));
}

}  // namespace
}  // namespace quarry::test
