// Programs whose requests never repeat, for which the pool gives free chunks new home addresses.

#include <gtest/gtest.h>

#include <quarry/quarry.hpp>

#include "simulator/simulator.hpp"
#include "strategies/pool/service.hpp"

namespace quarry::test {
namespace {

class PoolMoves : public ::testing::Test {
 protected:
  PoolMoves() { service.warm_up(); }

  void TearDown() override {
    service.free_all();
    service.pool->trim();
    EXPECT_EQ(service.pool->stats().reserved_bytes, 0U);
    EXPECT_EQ(sim::usage().mappings, before.mappings);
    EXPECT_EQ(mismatches(0), 0U);
  }

  sim::Usage before = sim::usage();
  Service service{0};
};

TEST_F(PoolMoves, UnmapNoOldHomeThatQueuedWorkUsesAndWaitForNone) {
  const std::size_t moved = service.moved_bytes();
  while (service.moved_bytes() == moved) service.request();
  const std::size_t unmaps = sim::calls("cuMemUnmap");
  const std::size_t waits = sim::calls("cuEventSynchronize");
  while (service.moved_bytes() < moved + Service::limit / 2) service.request();
  EXPECT_EQ(sim::calls("cuMemUnmap"), unmaps);
  EXPECT_EQ(sim::calls("cuEventSynchronize"), waits);

  sim::finish_work();
  while (service.moved_bytes() < moved + Service::limit) service.request();
  EXPECT_GT(sim::calls("cuMemUnmap"), unmaps);
}

TEST_F(PoolMoves, RetireTheAliasesThatDidNotPay) {
  for (int step = 0; step < 300; ++step) {
    service.request();
    sim::finish_work();
  }
  EXPECT_LE(sim::usage().address_ranges, before.address_ranges + 3);
}

TEST_F(PoolMoves, GiveWayToAliasesWhileTheStreamNeverCatchesUp) {
  const std::size_t moved = service.moved_bytes();
  const std::size_t aliases = sim::calls("cuMemAddressReserve");
  while (service.moved_bytes() < moved + 8 * Service::limit) service.request();
  EXPECT_GT(sim::calls("cuMemAddressReserve"), aliases + 30);
}

TEST_F(PoolMoves, EndOnceTheProgramBecomesALoop) {
  for (int round = 0, quiet_rounds = 0; quiet_rounds < 10; ++round) {
    ASSERT_LT(round, 500);
    const std::size_t moved = service.moved_bytes();
    service.free_all();
    service.random.seed(1);
    for (int step = 0; step < 30; ++step) service.request();
    sim::finish_work();
    quiet_rounds = service.moved_bytes() == moved ? quiet_rounds + 1 : 0;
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

}  // namespace
}  // namespace quarry::test
