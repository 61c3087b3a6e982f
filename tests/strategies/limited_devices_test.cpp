// Simulated devices that lack virtual memory, memory pools or peers.

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

void expect_default(Device device, const std::string& strategy) {
  const Context context = Context::create(device);
  EXPECT_EQ(Spec(context.allocator()->spec()).name(), strategy);
  const auto buffer = context.allocate<char>(1_MiB);
  const Pattern pattern = fresh_pattern(buffer);
  write(device, context.stream(), pattern);
  EXPECT_TRUE(holds(device, context.stream(), pattern));
}

TEST(LimitedDevice, WithoutVirtualMemoryDefaultsToAsyncAndExplainsPool) {
  const Device device = sim::device_without_virtual_memory;
  EXPECT_FALSE(device.properties().virtual_memory);
  EXPECT_TRUE(device.properties().memory_pools);
  expect_default(device, "async");
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, make_allocator(device, "pool")),
              HasSubstr("virtual memory"));
}

TEST(LimitedDevice, WithoutMemoryPoolsEitherDefaultsToCachingAndExplainsAsync) {
  const Device device = sim::device_with_malloc_only;
  EXPECT_FALSE(device.properties().memory_pools);
  expect_default(device, "caching");
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, make_allocator(device, "async")),
              HasSubstr("memory pools"));
}

TEST_P(EveryGpuStrategy, RefusesADeviceThatCannotBeAPeerAndCarriesOn) {
  use_briefly(1_MiB, stream());
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, allocator->enable_peer_access(2)), HasSubstr("device 2"));
  use_briefly(40_MiB, stream());
}

TEST_P(EveryGpuStrategy, TakesMemoryFromItsOwnDeviceAlone) {
  if (subject().host_visible) GTEST_SKIP() << "this strategy holds nothing of the device";
  Subject second = subject();
  second.device = 1;
  const auto there = second.make();
  const Stream stream_there = Stream::create(1);
  const std::size_t here = sim::bytes_in_use(0);
  const std::size_t before = sim::bytes_in_use(1);
  const Pattern block = fresh_pattern(there->allocate(40_MiB, stream_there), 40_MiB);
  write(1, stream_there, block);
  EXPECT_EQ(sim::bytes_in_use(0), here);
  EXPECT_GE(sim::bytes_in_use(1), before + 40_MiB);
  there->deallocate(block.pointer, block.bytes, stream_there);
}

}  // namespace
}  // namespace quarry::test
