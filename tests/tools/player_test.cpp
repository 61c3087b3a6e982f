#include "command/replay/player.hpp"

#include <gtest/gtest.h>

#include <quarry/error.hpp>
#include <quarry/strategy.hpp>

#include "command/replay/replay.hpp"
#include "harness/each_device.hpp"

namespace quarry::tools {
namespace {

constexpr std::size_t mib = std::size_t{1} << 20;

/// Blocks of 1 to 20 MiB on three streams, where every other one is freed two steps later.
Trace staircase() {
  TraceBuilder builder;
  std::vector<std::uint32_t> slots;
  for (std::uint16_t i = 0; i < 20; ++i) {
    slots.push_back(builder.allocate((i + 1) * mib, i % 3));
    if (i >= 2 && i % 2 == 0) builder.free(slots[i - 2], i % 3);
  }
  return std::move(builder).finish();
}

class Playing : public test::OnEachDevice {
 protected:
  const Trace trace = staircase();
};
QUARRY_RUN_ON_EACH_DEVICE(Playing);

TEST_P(Playing, GoesRoundAndRound) {
  const auto allocator = make_allocator(device(), "pool");
  QuarryTarget target(allocator, recorded_streams(device(), trace));
  EXPECT_EQ(Player(trace, target).advance(120).events, 120);
  EXPECT_EQ(allocator->stats().allocations, 60);
  EXPECT_EQ(allocator->stats().live_bytes, 0);
}

TEST_P(Playing, LeavesNothingLiveWhereverItStops) {
  const auto allocator = make_allocator(device(), "pool");
  QuarryTarget target(allocator, recorded_streams(device(), trace));
  for (std::size_t events = 1; events < trace.events.size(); ++events) {
    Player(trace, target).advance(events);
    EXPECT_EQ(allocator->stats().live_bytes, 0) << events;
    EXPECT_EQ(allocator->stats().allocations, allocator->stats().deallocations) << events;
  }
}

TEST_P(Playing, LeavesNothingLiveWhenMemoryRunsOut) {
  const auto allocator = make_allocator(device(), "direct:limit=64MiB");
  QuarryTarget target(allocator, recorded_streams(device(), trace));
  EXPECT_THROW(Player(trace, target).pass(), OutOfMemory);
  EXPECT_GT(allocator->stats().allocations, 0);
  EXPECT_EQ(allocator->stats().live_bytes, 0);
}

TEST_P(Playing, StopsWhenItsTimeIsUp) {
  QuarryTarget target(make_allocator(device(), "pool"), recorded_streams(device(), trace));
  const std::size_t played = Player(trace, target).pass(Seconds(0)).events;
  EXPECT_GT(played, 0);
  EXPECT_LT(played, trace.events.size());
}

TEST_P(Playing, VerifiesAndMeasuresEveryStrategy) {
  for (const std::string& spec : comparable_strategies(device())) {
    const ReplayResult result = replay(trace, device(), spec, /*verified=*/true);
    EXPECT_EQ(result.peak_live_bytes, 129 * mib) << spec;
    EXPECT_GE(result.peak_reserved_bytes, result.peak_live_bytes) << spec;
    EXPECT_GT(result.warm_ns_per_event, 0) << spec;
  }
}

}  // namespace
}  // namespace quarry::tools
