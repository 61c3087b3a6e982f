// The strategies whose memory the host can touch.

#include <algorithm>
#include <fstream>
#include <span>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"
#include "harness/wrapper.hpp"

namespace quarry::test {
namespace {

class HostMemory : public Conformance {};
INSTANTIATE_TEST_SUITE_P(, HostMemory,
                         ::testing::Values(Subject{.strategy = "pinned"},
                                           Subject{.strategy = "managed"},
                                           Subject{.strategy = "managed", .variant = "prefetch"}),
                         ::testing::PrintToStringParamName());

std::span<std::uint32_t> words_of(const Pattern& block) {
  return {static_cast<std::uint32_t*>(block.pointer), block.bytes / sizeof(std::uint32_t)};
}

TEST_P(HostMemory, IsTheHostsToWriteAtOnceAlthoughAFreedBlockIsStillBusy) {
  for (const char* options : {"", "poison"}) {
    remake(options);
    const Pattern busy = take(2_MiB);
    write(device(), stream(), busy, slowly);
    give(busy);

    const Pattern next = take(2_MiB);
    std::ranges::fill(words_of(next), next.value);
    EXPECT_TRUE(holds(device(), stream(), next));
    give(next);
  }
}

TEST_P(HostMemory, ShowsTheHostWhatAKernelWrote) {
  const Pattern block = take(64_KiB);
  write(device(), stream(), block);
  stream().synchronize();
  EXPECT_EQ(std::ranges::count(words_of(block), block.value), words_of(block).size());
  give(block);
}

TEST_P(HostMemory, KeepsWhatTheHostWroteIntoEachTemporaryOfAGraph) {
  Capture capture(stream());
  for (int temporary = 0; temporary < 2; ++temporary) {
    const Pattern block = take(1_KiB);
    std::ranges::fill(words_of(block), block.value);
    check(device(), stream(), block);
    give(block);
  }
  ok(cudaGraphLaunch(instantiate(capture.end()).get(), stream()));
  EXPECT_EQ(mismatches(device()), 0U);
}

TEST_P(HostMemory, DoesSoUnderAUsersStrategyToo) {
  const auto wrapper = std::make_shared<Wrapper>(allocator);
  Capture capture(stream());
  for (int temporary = 0; temporary < 2; ++temporary) {
    const Pattern block = fresh_pattern(wrapper->allocate(1_KiB, stream()), 1_KiB);
    std::ranges::fill(words_of(block), block.value);
    check(device(), stream(), block);
    wrapper->deallocate(block.pointer, block.bytes, stream());
  }
  ok(cudaGraphLaunch(instantiate(capture.end()).get(), stream()));
  EXPECT_EQ(mismatches(device()), 0U);
  EXPECT_TRUE(trims_to_nothing());
}

TEST_P(HostMemory, RefusesMoreThanTheMachineHas) {
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, take(65536_GiB)), HasSubstr("the whole host"));
}

TEST_P(HostMemory, NeedsAGpu) {
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, make_allocator(Device::host(), subject().spec())),
              HasSubstr("the host device lacks"));
}

TEST(Pinned, KeepsItsBookkeepingLevelOverCyclesOfAllocateFreeAndTrim) {
  if (!simulated()) GTEST_SKIP() << "pinning real memory this often takes minutes";
  const auto pinned = make_allocator(0, "pinned");
  const Stream stream = Stream::create(0);
  const auto data_pages_after = [&](int cycles) {
    for (int cycle = 0; cycle < cycles; ++cycle) {
      pinned->deallocate(pinned->allocate(1_KiB, stream), 1_KiB, stream);
      pinned->trim();
    }
    std::array<long, 6> statm{};
    std::ifstream file("/proc/self/statm");
    for (long& field : statm) file >> field;
    return statm.back();
  };
  const long before = data_pages_after(100);
  // A batch of nodes left behind by each cycle would make 2,500 pages.
  EXPECT_LT(data_pages_after(10'000) - before, 250);
}

TEST(Pinned, StaysBoundedWhenItsRequestsKeepGrowing) {
  QUARRY_NEEDS_GPUS(1);
  // Pinning gigabytes of real memory takes seconds.
  const std::size_t largest = simulated() ? 1_GiB : 64_MiB;
  const auto pinned = make_allocator(0, "pinned");
  const Stream stream = Stream::create(0);
  for (std::size_t bytes = 16_MiB; bytes <= largest; bytes += 2_MiB) {
    pinned->deallocate(pinned->allocate(bytes, stream), bytes, stream);
    stream.synchronize();
  }
  // A slab is a quarter of the pool. So the last one that is too small is added to under 4 times
  // the largest request, and the one after it to under 5 times.
  EXPECT_LE(pinned->stats().peak_reserved_bytes, 5 * largest * 5 / 4);
}

TEST(Pinned, WaitsForALaggingStreamOnlyAtAQuarterOfTheHostsMemory) {
  if (!simulated()) GTEST_SKIP() << "pinning this much real memory takes too long";
  const std::size_t quarter = Device::host().memory().total_bytes / 4;
  const std::size_t bytes = quarter / 16;
  const auto pinned = make_allocator(0, "pinned");
  const Stream stream = Stream::create(0);
  const Busy busy(stream);
  for (int round = 0; round < 64; ++round) {
    pinned->deallocate(pinned->allocate(bytes, stream), bytes, stream);
    EXPECT_TRUE(busy.still() || pinned->stats().reserved_bytes + bytes > quarter);
  }
  EXPECT_LE(pinned->stats().peak_reserved_bytes, quarter + 256_MiB);
}

TEST(Pinned, WaitsForALaggingStreamAtItsLimit) {
  QUARRY_NEEDS_GPUS(1);
  const auto pinned = make_allocator(0, "pinned:limit=128MiB");
  const Stream stream = Stream::create(0);
  for (std::size_t bytes = 16_MiB; bytes <= 64_MiB; bytes += 2_MiB) {
    void* block = pinned->allocate(bytes, stream);
    write(0, stream, fresh_pattern(block, 1_KiB), slowly);
    pinned->deallocate(block, bytes, stream);
  }
  EXPECT_LE(pinned->stats().peak_reserved_bytes, 128_MiB);
}

}  // namespace
}  // namespace quarry::test
