#include <gmock/gmock.h>

#include <random>

#include "command/report/advice.hpp"
#include "command/report/measurement.hpp"
#include "command/report/profile.hpp"
#include "harness/each_device.hpp"

namespace quarry::tools {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr std::size_t mib = std::size_t{1} << 20;

TEST(Curve, KeepsAPeakAndATroughOfOneEventAmongAMillion) {
  constexpr std::size_t events = 1'000'001;
  Curve curve(events);
  for (std::size_t i = 0; i < events; ++i) curve.append(i == 777'777 ? 9 : i == events - 1 ? 1 : 5);
  EXPECT_LE(curve.highs().size(), Curve::max_points);
  EXPECT_EQ(curve.highs()[777'777 / curve.step()], 9U);
  EXPECT_EQ(std::ranges::count(curve.highs(), 9U), 1);
  EXPECT_EQ(curve.lows().back(), 1U);
}

/// 3 MiB and 4 MiB are live at the fourth event; 1 MiB is never freed.
Trace short_trace() {
  TraceBuilder builder;
  builder.free(builder.allocate(4 * mib, 0), 0);
  const std::uint32_t first = builder.allocate(3 * mib, 0);
  const std::uint32_t second = builder.allocate(4 * mib, 1);
  builder.free(first, 0);
  builder.free(second, 0);
  builder.allocate(mib, 1);
  return std::move(builder).finish();
}

TEST(Profile, GroupsBlocksBySizeAndByTheStreamThatAllocatedThem) {
  const Profile profile(short_trace());
  EXPECT_EQ(profile.peak_event, 4U);
  EXPECT_THAT(profile.live.highs(), ElementsAre(4 * mib, 0, 3 * mib, 7 * mib, 4 * mib, 0, mib));
  // Allocations, first event, most, at the peak, freed elsewhere, never freed.
  using testing::FieldsAre;
  EXPECT_THAT(profile.by_size[20], FieldsAre(1, 7, mib, 0, 0, mib));
  EXPECT_THAT(profile.by_size[22], FieldsAre(3, 1, 7 * mib, 7 * mib, 1, 0));
  EXPECT_THAT(profile.by_stream, ElementsAre(FieldsAre(2, 1, 4 * mib, 3 * mib, 0, 0),
                                             FieldsAre(2, 4, 4 * mib, 4 * mib, 1, mib)));
  EXPECT_THAT(profile.largest.at(4 * mib), FieldsAre(2, 1, 4 * mib, 4 * mib, 1, 0));
}

TEST(Profile, CountsTheLargestSizesWhateverOrderTheyComeIn) {
  std::mt19937 random(1);
  std::map<std::size_t, std::size_t> counts;
  TraceBuilder builder;
  for (int i = 0; i < 2000; ++i) {
    const std::size_t bytes = 1 + (random() % 100);
    ++counts[bytes];
    builder.free(builder.allocate(bytes, 0), 0);
  }
  const Profile profile(std::move(builder).finish());
  ASSERT_EQ(profile.largest.size(), Profile::largest_sizes);
  EXPECT_EQ(profile.largest.rbegin()->first, 91U);
  for (const auto& [bytes, usage] : profile.largest) EXPECT_EQ(usage.allocations, counts[bytes]);
}

TEST(AddressMap, KeepsShortGapsAndCutsLongOnes) {
  const AddressMap map({{9000, 30, 2}, {1000, 10, 0}, {1015, 20, 1}}, 5);
  EXPECT_EQ(map.length, 65U);
  using testing::FieldsAre;
  EXPECT_THAT(map.pieces, ElementsAre(FieldsAre(0, 10, 1000, 10, 1, 0, false),
                                      FieldsAre(15, 20, 1015, 20, 1, 1, false),
                                      FieldsAre(35, 30, 9000, 30, 1, 2, true)));
}

TEST(AddressMap, JoinsManyBlocksIntoFewPiecesAndLosesNone) {
  std::vector<PlacedBlock> blocks;
  for (std::uintptr_t i = 0; i < 100'000; ++i) blocks.push_back({i * 512, 100, 0});
  const AddressMap map(blocks, 1024);
  EXPECT_LE(map.pieces.size(), (2 * AddressMap::resolution) + 1);
  std::size_t live = 0;
  for (const AddressMap::Piece& piece : map.pieces) live += piece.live_bytes;
  EXPECT_EQ(live, 100 * blocks.size());
}

class Measuring : public test::OnEachDevice {};
QUARRY_RUN_ON_EACH_DEVICE(Measuring);

TEST_P(Measuring, FollowsTheLogAndMapsItsPeak) {
  const Measurement result = measure(short_trace(), 4, device(), "direct", true);
  EXPECT_THAT(result.reserved.highs(), ElementsAre(4 * mib, 0, 3 * mib, 7 * mib, 4 * mib, 0, mib));
  EXPECT_EQ(result.peak_reserved_bytes, 7 * mib);
  ASSERT_EQ(result.map.pieces.size(), 2U);
  EXPECT_EQ(result.map.pieces[0].live_bytes + result.map.pieces[1].live_bytes, 7 * mib);
  EXPECT_GT(result.warm_ns_per_event, 0);
  EXPECT_TRUE(result.verified);
}

TEST_P(Measuring, KeepsWhatCameBeforeAFailure) {
  const Measurement result = measure(short_trace(), 4, device(), "direct:limit=5MiB", false);
  EXPECT_THAT(result.reserved.highs(), ElementsAre(4 * mib, 0, 3 * mib));
  EXPECT_THAT(result.failure, HasSubstr("limit"));
  EXPECT_FALSE(result.warm_ns_per_event);
}

Measurement measured(const char* spec, std::size_t reserved_mib, std::optional<double> ns) {
  return {.allocator = spec,
          .reserved = Curve(1),
          .peak_reserved_bytes = reserved_mib * mib,
          .warm_ns_per_event = ns};
}

TEST(Advice, IsTheFastestThatIsNotWasteful) {
  const Measurement slow = measured("slow", 1000, 900);
  EXPECT_EQ(advise({slow, measured("fast", 1250, 10)}).allocator, "fast");
  EXPECT_EQ(advise({measured("slow", 1, 900), measured("fast", 65, 10)}).allocator, "fast");

  const Advice advice = advise({slow, measured("fast", 1251, 10), measured("middling", 1100, 50)});
  EXPECT_EQ(advice.allocator, "middling");
  EXPECT_THAT(advice.reason, HasSubstr("fast is faster, at 10 ns, but reserves 151.00 MiB more"));
  EXPECT_THAT(advice.reason, HasSubstr("slow, saves only 100.00 MiB"));
}

TEST(Advice, NeverNamesAnAllocatorThatFailed) {
  const Measurement failed = measured("failed", 1, std::nullopt);
  EXPECT_EQ(advise({failed, measured("slow", 1000, 900)}).allocator, "slow");
  EXPECT_EQ(advise({failed}).allocator, "");
}

TEST(Advice, TriesALimitOnlyOnAWastefulPool) {
  EXPECT_EQ(tighter_pool({measured("pool", 1250, 10)}, 1000 * mib), std::nullopt);
  EXPECT_EQ(tighter_pool({measured("pool", 1251, 10)}, 1000 * mib), "pool:limit=1125MiB");
}

}  // namespace
}  // namespace quarry::tools
