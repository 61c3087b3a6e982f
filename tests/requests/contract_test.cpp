// What every allocator promises on one stream: sizes, alignment, statistics and trimming.

#include <algorithm>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

constexpr std::size_t largest = std::numeric_limits<std::size_t>::max();

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

TEST_P(EveryStrategy, KnowsItsDeviceAndSpec) {
  EXPECT_EQ(allocator->device(), device());
  EXPECT_EQ(Spec(allocator->spec()).to_string(), Spec(subject().spec()).to_string());
  EXPECT_EQ(allocator->limit(), std::nullopt);
}

TEST_P(EveryStrategy, HandsOutAlignedBlocksThatKeepTheirContents) {
  for (const Path path : both_paths) {
    std::vector<Pattern> blocks;
    for (const std::size_t round : {default_alignment, 4_KiB, 1_MiB, 2_MiB, 8_MiB}) {
      for (const std::size_t bytes : {std::size_t{1}, round - 1, round, round + 1}) {
        blocks.push_back(take(bytes, via(path, stream())));
        EXPECT_EQ(address_of(blocks.back().pointer) % default_alignment, 0U);
        write(device(), stream(), blocks.back());
      }
    }
    check(device(), stream(), blocks);
    for (const Pattern& block : blocks) give(block, via(path, stream()));
  }
}

TEST_P(EveryStrategy, KeepsLiveBlocksIntactThroughChurn) {
  std::mt19937 random(1);
  std::vector<Pattern> blocks(32);
  std::size_t live = 0;
  std::size_t peak = 0;
  for (int step = 0; step < 300; ++step) {
    const StreamRef on = via(both_paths.at(random() % 2), stream());
    Pattern& block = blocks[random() % blocks.size()];
    if (block.pointer != nullptr) check(device(), on, block);
    give(block, on);
    live -= block.bytes;
    block = take(1 + (random() % (std::size_t{2} << (random() % 21))), on);
    write(device(), on, block);
    live += block.bytes;
    peak = std::max(peak, live);
    ASSERT_EQ(stats().live_bytes, live);
    ASSERT_GE(stats().reserved_bytes, live);
  }
  EXPECT_GE(stats().peak_live_bytes, peak);
  for (const Pattern& block : blocks) give(block);
}

TEST_P(EveryStrategy, HonoursAnyPowerOfTwoAlignment) {
  std::vector<Pattern> blocks;
  for (std::size_t alignment = 1; alignment <= 16_MiB; alignment *= 2) {
    blocks.push_back(fresh_pattern(allocator->allocate(1000, stream(), alignment), 1000));
    EXPECT_EQ(address_of(blocks.back().pointer) % std::max(alignment, default_alignment), 0U);
    write(device(), stream(), blocks.back());
  }
  EXPECT_EQ(stats().live_bytes, 1000 * blocks.size());
  check(device(), stream(), blocks);
  // The free may name the alignment or leave it out.
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    allocator->deallocate(blocks[i].pointer, 1000, stream(), i % 2 == 0 ? 1U << i : 256);
  }
}

TEST_P(EveryStrategy, RefusesAnAlignmentThatIsNoPowerOfTwo) {
  for (const std::size_t alignment : {0, 3, 768}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, allocator->allocate(8, stream(), alignment)),
                HasSubstr("power of two"));
  }
  EXPECT_EQ(stats().allocations, 0U);
}

TEST_P(EveryStrategy, AnswersZeroBytesWithNullAndIgnoresANullFree) {
  EXPECT_EQ(allocator->allocate(0, stream()), nullptr);
  EXPECT_EQ(allocator->allocate(0, stream(), 4_KiB), nullptr);
  allocator->deallocate(nullptr, 0, stream());
  allocator->deallocate(nullptr, 100, stream());
  EXPECT_EQ(new_context().allocate<int>(0).data(), nullptr);
  EXPECT_EQ(stats().allocations, 0U);
  EXPECT_EQ(stats().deallocations, 0U);
  EXPECT_EQ(stats().peak_reserved_bytes, 0U);
}

TEST(AFreeOfZeroBytes, IsReportedAndLeavesTheBlockLive) {
  in_child(
      [] {
        const auto allocator = make_allocator(Device::host(), "pool");
        void* block = allocator->allocate(1000, nullptr);
        allocator->deallocate(block, 0, nullptr);
        EXPECT_EQ(allocator->stats().live_bytes, 1000U);
        allocator->deallocate(block, 1000, nullptr);
      },
      HasSubstr("its size was given as 0"));
}

TEST_P(EveryStrategy, RefusesSizesWhoseRoundingWouldWrap) {
  const Pattern block = take(1_KiB);
  write(device(), stream(), block);
  for (const std::size_t bytes : {largest, largest - 255, largest - 511, largest - 8_MiB,
                                  (largest / 2) + 2, largest / 2, std::size_t{1} << 48}) {
    for (const std::size_t alignment : {default_alignment, 1_MiB}) {
      EXPECT_THAT(QUARRY_MESSAGE(std::exception, allocator->allocate(bytes, stream(), alignment)),
                  ::testing::AnyOf(HasSubstr("overflow"), HasSubstr("out of memory")))
          << bytes;
    }
  }
  EXPECT_ANY_THROW(std::ignore = allocator->allocate(1, stream(), (largest / 2) + 1));
  EXPECT_ANY_THROW(std::ignore = new_context().allocate<double>((largest / 8) + 2));
  EXPECT_EQ(stats().allocations, 1U);
  EXPECT_EQ(stats().peak_live_bytes, 1_KiB);
  EXPECT_LT(stats().peak_reserved_bytes, 1_GiB);
  check(device(), stream(), block);
  give(block);
}

TEST_P(EveryStrategy, HandlesABlockPastFourGibibytes) {
  constexpr std::size_t bytes = 4_GiB + 1_KiB;
  if (device().memory().total_bytes < 3 * bytes) GTEST_SKIP() << "needs 12 GiB";
  const Pattern block = take(bytes);
  const Pattern neighbour = take(1_KiB);
  EXPECT_EQ(stats().live_bytes, bytes + 1_KiB);
  EXPECT_GE(stats().reserved_bytes, bytes);
  const std::array parts{fresh_pattern(block.pointer, 1_KiB), neighbour,
                         fresh_pattern(static_cast<char*>(block.pointer) + 4_GiB, 1_KiB)};
  write(device(), stream(), parts);
  check(device(), stream(), parts);
  give(block);
  EXPECT_EQ(stats().live_bytes, 1_KiB);
  give(neighbour);
}

TEST_P(EveryStrategy, CountsExactlyOnOneStream) {
  const Pattern first = take(1000);
  const Pattern second = take(3_MiB + 1);
  give(first);
  const Pattern third = take(7);
  const Stats now = stats();
  EXPECT_EQ(now.live_bytes, 3_MiB + 8);
  EXPECT_EQ(now.peak_live_bytes, 3_MiB + 1001);
  EXPECT_EQ(now.allocations, 3U);
  EXPECT_EQ(now.deallocations, 1U);
  EXPECT_GE(now.reserved_bytes, now.live_bytes);
  EXPECT_GE(now.peak_reserved_bytes, std::max(now.reserved_bytes, now.peak_live_bytes));

  give(second);
  give(third);
  allocator->trim();
  EXPECT_EQ(stats().reserved_bytes, 0U);
  EXPECT_EQ(stats().peak_live_bytes, now.peak_live_bytes);
  EXPECT_EQ(stats().peak_reserved_bytes, now.peak_reserved_bytes);
}

TEST_P(EveryStrategy, TrimsAroundLiveBlocksAndWorksAfterwards) {
  const Pattern before = take(1_MiB);
  const Pattern hole = take(128_MiB);
  const Pattern after = take(1_MiB);
  write(device(), stream(), std::array{before, after});
  give(hole);
  allocator->trim();
  EXPECT_LE(stats().reserved_bytes, 64_MiB);
  use_briefly(4_MiB, stream());
  check(device(), stream(), std::array{before, after});
  give(before);
  give(after);
}

TEST_P(EveryStrategy, KeepsReservedBytesLevelAcrossSynchronisations) {
  use_briefly(3_MiB, stream());
  stream().synchronize();
  const std::size_t reserved = stats().reserved_bytes;
  EXPECT_EQ(reserved != 0, subject().caches);
  for (int round = 0; round < 20; ++round) {
    give(take(3_MiB));
    stream().synchronize();
    drain(device());
    ASSERT_EQ(stats().reserved_bytes, reserved);
  }
}

TEST_P(EveryGpuStrategy, LeavesTheDevicesDefaultMemoryPoolAlone) {
  use_briefly(3_MiB, stream());
  cudaMemPool_t pool = nullptr;
  ok(cudaDeviceGetDefaultMemPool(&pool, 0));
  for (const auto attribute : {cudaMemPoolAttrReleaseThreshold, cudaMemPoolAttrUsedMemHigh}) {
    std::uint64_t value = 1;
    ok(cudaMemPoolGetAttribute(pool, attribute, &value));
    EXPECT_EQ(value, 0U);
  }
}

TEST_P(EveryGpuStrategy, NeitherSwallowsNorFailsOnTheCallersPendingError) {
  ASSERT_EQ(cudaSetDevice(1000), cudaErrorInvalidDevice);
  remake({});
  for (const Path path : both_paths) {
    give(take(1_KiB, via(path, stream())), via(path, stream()));
    give(take(1_KiB, via(path, stream())), via(path, stream()));
    EXPECT_EQ(cudaPeekAtLastError(), cudaErrorInvalidDevice);
  }
  allocator->trim();
  new_context().synchronize();
  remake({});
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST_P(EveryStrategy, ReservesItsInitialSizeUpFrontIfItTakesOne) {
  const auto all = strategies();
  const auto& options = std::ranges::find(all, subject().strategy, &Strategy::name)->options;
  if (std::ranges::count(options, "initial", &Option::name) == 0) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, subject().make("initial=1MiB")),
                HasSubstr("initial"));
    return;
  }
  EXPECT_ANY_THROW(std::ignore = subject().make("initial=128MiB,limit=64MiB"));
  remake("initial=128MiB");
  // With CUDA 12, `sanitize` takes the option but keeps no cache to put the memory in.
  if (!subject().caches) {
    EXPECT_EQ(stats().reserved_bytes, 0U);
    return;
  }
  EXPECT_EQ(stats().reserved_bytes, 128_MiB);
  EXPECT_EQ(stats().allocations, 0U);
  EXPECT_EQ(stats().peak_live_bytes, 0U);
  give(take(100_MiB));
  EXPECT_EQ(stats().peak_reserved_bytes, 128_MiB);
}

}  // namespace
}  // namespace quarry::test
