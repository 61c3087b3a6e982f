// Looks for a program on which the pool breaks the bounds that docs/pool.md states. It counts work,
// not time. QUARRY_SEARCH_SEED is the first seed, and QUARRY_SEARCH_COUNT how many to try.

#include <gtest/gtest.h>

#include <string>

#include <quarry/quarry.hpp>

#include "harness/each_device.hpp"
#include "harness/setting.hpp"
#include "harness/sizes.hpp"
#include "pool/pool.hpp"
#include "pool/scenario.hpp"

namespace quarry::test {
namespace {

class PoolSearch : public OnEachDevice {
 protected:
  static void expect_within_bounds(std::uint32_t seed) {
    const Scenario scenario = Scenario::from(seed);
    SCOPED_TRACE(::testing::Message() << scenario);
    const auto pool = make_allocator(
        device(), scenario.limit ? "pool:limit=" + std::to_string(*scenario.limit) : "pool");
    const std::size_t free_bytes = device().memory().free_bytes;
    const Outcome outcome = play(scenario, *pool);

    const Stats stats = pool->stats();
    const std::size_t live = stats.peak_live_bytes;
    const std::size_t last_step = scenario.most_bytes + 16_MiB;
    const detail::Pool::Work work = static_cast<detail::Pool&>(*pool).work();
    const std::size_t room = scenario.limit.value_or(free_bytes);
    if (!scenario.is_busy) {
      EXPECT_LE(stats.peak_reserved_bytes, 2 * live + 32_MiB + last_step);
    }
    if (stats.peak_reserved_bytes + last_step < room) {
      EXPECT_EQ(work.stream_waits, 0U);
    }
    if (scenario.limit.value_or(SIZE_MAX) >= (scenario.cap * 3 / 2) + 64_MiB) {
      EXPECT_EQ(outcome.refusals, 0U);
    }

    EXPECT_LE(work.fences, 32 * scenario.requests);
    EXPECT_LE(work.ranges_moved, 256 * scenario.requests);
    EXPECT_LE(stats.moved_bytes, outcome.requested_bytes);

    pool->trim();
    EXPECT_EQ(pool->stats().reserved_bytes, 0U);
  }
};
QUARRY_RUN_ON_EACH_DEVICE(PoolSearch);

TEST_P(PoolSearch, FindsNoProgramThatBreaksTheBounds) {
  const std::uint64_t first = setting("QUARRY_SEARCH_SEED", 1);
  const std::uint64_t end = first + setting("QUARRY_SEARCH_COUNT", 8);
  for (std::uint64_t seed = first; seed < end; ++seed) expect_within_bounds(seed);
}

// Many streams that are always busy, blocks that are a little smaller than a page, and phases in
// which small blocks take over the chunks of larger ones.
TEST_P(PoolSearch, HoldsTheBoundsOnTheHardestProgramsKnown) {
  for (const std::uint32_t seed : {12, 74, 82, 118, 121, 175, 301, 371, 676})
    expect_within_bounds(seed);
}

}  // namespace
}  // namespace quarry::test
