// The current device, and peer access.

#include <stdexcept>

#include <quarry/raw.hpp>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

TEST_P(EveryGpuStrategy, WorksWhileAnotherDeviceIsCurrent) {
  QUARRY_NEEDS_GPUS(2);
  const Stream legacy = Stream::legacy(device());
  const Pattern older = take(64_MiB);
  const CurrentDevice other(1);
  give(older);
  remake({});
  for (const StreamRef on : {StreamRef(stream()), StreamRef(stream().get()), StreamRef(legacy),
                             StreamRef(cudaStreamPerThread)}) {
    use_briefly(1_MiB, on);
    EXPECT_EQ(current_device(), 1);
  }
  EXPECT_TRUE(trims_to_nothing());
  EXPECT_EQ(current_device(), 1);
}

TEST_P(EveryGpuStrategy, FreesOnTheOwningDeviceWhileUnwinding) {
  QUARRY_NEEDS_GPUS(2);
  const CurrentDevice restore(0);
  try {
    const auto buffer = new_context().allocate<char>(1_MiB);
    write(device(), stream(), fresh_pattern(buffer), slowly);
    ok(cudaSetDevice(1));
    throw std::domain_error("unwind");
  } catch (const std::domain_error&) {
    EXPECT_EQ(stats().live_bytes, 0U);
    EXPECT_EQ(current_device(), 1);
  }
}

TEST_P(EveryGpuStrategy, RefusesAStreamOfAnotherDevice) {
  const Stream foreign = Stream::create(gpu_count() > 1 ? Device(1) : Device::host());
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, take(1_KiB, foreign)),
              HasSubstr(foreign.device().to_string()));
}

TEST_P(EveryGpuStrategy, OpensPresentAndFutureBlocksToAPeer) {
  QUARRY_NEEDS_PEER_GPUS();

  const Pattern present = take(1_MiB);
  allocator->enable_peer_access(1);
  allocator->enable_peer_access(1);
  EXPECT_EQ(current_device(), 0);
  const Stream peer = Stream::create(1);
  for (const Pattern& block : {present, take(40_MiB)}) {
    write(device(), stream(), block);
    peer.wait(Event(stream()));
    allocator->use_on(block.pointer, peer);
    check(1, peer, block, slowly);
    give(block);
    use_briefly(block.bytes, stream());
  }
  EXPECT_EQ(mismatches(1), 0U);
}

TEST_P(EveryGpuStrategy, RefusesAPeerThatDoesNotExist) {
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, allocator->enable_peer_access(1000)),
              HasSubstr("device 1000"));
  allocator->enable_peer_access(device());
}

TEST(TwoDevices, BlocksInPlaceOfCudaMallocsAreOpenToTheOtherGpuThatHasSome) {
  QUARRY_NEEDS_PEER_GPUS();
  in_child([] {
    const std::array blocks{allocate_raw(Device(0), 1_MiB), allocate_raw(Device(1), 1_MiB)};
    for (const int user : {0, 1}) {
      const Pattern others = fresh_pattern(blocks.at(1 - user), 1_MiB);
      write(user, Stream::legacy(user), others);
      EXPECT_TRUE(holds(user, Stream::legacy(user), others));
    }
  });
}

}  // namespace
}  // namespace quarry::test
