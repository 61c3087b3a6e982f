// What the strategies ask of CUDA, which only the simulator can count.

#include "harness/conformance.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

TEST_P(EveryGpuStrategy, ReportsAsReservedWhatItHoldsOfTheDevice) {
  if (subject().host_visible) GTEST_SKIP() << "this strategy holds nothing of the device";
  const std::size_t before = sim::bytes_in_use(0);
  const auto expect_agreement = [&] {
    // cudaMalloc rounds each block up a little, which nobody can see from outside.
    EXPECT_NEAR(stats().reserved_bytes, sim::bytes_in_use(0) - before, 1_KiB);
  };
  const Pattern small = take(1_KiB);
  const Pattern large = take(100_MiB);
  expect_agreement();
  give(large);
  expect_agreement();
  allocator->trim();
  expect_agreement();
  give(small);
}

TEST_P(EveryGpuStrategy, TakesNothingNewFromTheDeviceOnceWarm) {
  if (!subject().caches) GTEST_SKIP() << "this strategy keeps no cache";
  const auto device_allocations = [] {
    return sim::calls("cudaMalloc") + sim::calls("cuMemAlloc") + sim::calls("cuMemCreate") +
           sim::calls("cuMemMap") + sim::calls("cuMemHostAlloc");
  };
  use_briefly(3_MiB, stream());
  stream().synchronize();
  const std::size_t warm = device_allocations();
  for (int round = 0; round < 20; ++round) {
    use_briefly(3_MiB, stream());
    stream().synchronize();
  }
  EXPECT_EQ(device_allocations(), warm);
}

TEST_P(EveryGpuStrategy, MakesNoCallForNothing) {
  const std::size_t before = sim::calls();
  give(take(0));
  EXPECT_EQ(sim::calls(), before);
}

TEST(Managed, PrefetchesANewBlockOnlyIfAsked) {
  const Stream stream = Stream::create(0);
  for (const auto& [spec, prefetches] : {std::pair{"managed", 0U}, {"managed:prefetch", 1U}}) {
    const auto managed = make_allocator(0, spec);
    const std::size_t before = sim::calls("cuMemPrefetchAsync");
    managed->deallocate(managed->allocate(1_KiB, stream), 1_KiB, stream);
    EXPECT_EQ(sim::calls("cuMemPrefetchAsync") - before, prefetches);
  }
}

TEST(Pinned, AsksOnceAboutABusyStreamAndReusesTheOtherStreamsBlocks) {
  const auto pinned = make_allocator(0, "pinned");
  const Stream slow = Stream::create(0);
  const Stream quick = Stream::create(0);
  const Busy busy(slow);
  for (int round = 0; round < 128; ++round) {
    pinned->deallocate(pinned->allocate(8_KiB, slow), 8_KiB, slow);
  }
  void* const block = pinned->allocate(1_MiB, quick);  // It fills the first slab.
  pinned->deallocate(block, 1_MiB, quick);
  quick.synchronize();
  const std::size_t before = sim::calls("cuEventQuery");
  EXPECT_EQ(pinned->allocate(1_MiB, quick), block);
  EXPECT_EQ(sim::calls("cuEventQuery") - before, 2U);
  pinned->deallocate(block, 1_MiB, quick);
}

TEST(PoolOnOneStream, RecordsNoEventForAFree) {
  const auto pool = make_allocator(0, "pool");
  const Stream stream = Stream::create(0);
  pool->deallocate(pool->allocate(1_MiB, stream), 1_MiB, stream);
  const std::size_t before = sim::calls("cuEventRecord");
  for (int round = 0; round < 100; ++round) {
    pool->deallocate(pool->allocate(1_MiB, stream), 1_MiB, stream);
  }
  EXPECT_EQ(sim::calls("cuEventRecord"), before);
}

}  // namespace
}  // namespace quarry::test
