#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <stdexcept>

#include "benchmark/isolation.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;

Section section(std::string_view name, void (*run)(const Bench&)) {
  return {name, [](const Contender&, const Conditions&) { return true; }, run, nullptr};
}

void record_one(const Bench& bench) { bench.record("table", "column", 1); }

TEST(BenchmarkIsolation, AFailedSectionLosesNeitherItsEarlierFiguresNorTheOtherSections) {
  const auto crash = [](const Bench& bench) {
    record_one(bench);
    std::raise(SIGKILL);
  };
  const auto fail = [](const Bench&) { throw std::runtime_error("no good"); };
  Results results;
  run_isolated(find_contender("pool"),
               {section("a", crash), section("b", fail), section("c", record_one)},
               {Device::host(), {}}, results);
  EXPECT_EQ(results.figures.size(), 2);
  EXPECT_THAT(results.failures, ElementsAre("pool, a: Killed", "pool, b: no good"));
}

TEST(BenchmarkIsolation, NamesAMissingPeerWithoutFailing) {
  Results results;
  run_isolated({.name = "peer", .module = "absent.so"}, {section("a", record_one)},
               {Device::host(), {}}, results);
  EXPECT_THAT(results.notes, ElementsAre(StartsWith("peer is missing")));
  EXPECT_TRUE(results.failures.empty());
}

TEST(BenchmarkGoals, AreJudgedAgainstTheBestPeerAlone) {
  Results results;
  results.figures = {{"t", "pool", "c", 10, false},
                     {"t", "slow", "c", 90, true},
                     {"t", "fast", "c", 30, true},
                     {"t", "fast", "other", 1, true}};
  const Side best = best_peer(results, "t", "c");
  const Side pool = side(results, "t", "pool", "c");
  EXPECT_EQ(best_peer(results, "t", "c", Better::higher).name, "slow");
  EXPECT_EQ(ratio_at_least("", best, pool, 3).verdict(), "met");
  EXPECT_EQ(ratio_at_least("", best, pool, 3.01).verdict(), "missed");
  EXPECT_EQ(ratio_at_most("", best, pool, 2.99).verdict(), "missed");
  EXPECT_EQ(ratio_at_most("", best, side(results, "t", "absent", "c"), 9).verdict(),
            "not measured");
}

TEST(BenchmarkGoals, NoneIsMetWithoutAMeasurement) {
  for (const Section& each : all_sections()) {
    for (const Goal& goal : each.goals({})) EXPECT_EQ(goal.verdict(), "not measured") << goal.name;
  }
}

TEST(BenchmarkWorkloads, ChurnKeepsItsBlocksLiveAndItsSizesInRange) {
  const tools::Trace trace = generate({100, 1000, log_uniform(256, mib), 4});
  EXPECT_EQ(trace.slots, 100);
  EXPECT_EQ(trace.streams, 4);
  EXPECT_EQ(trace.events.size(), 2200);
  const auto [least, most] = std::ranges::minmax(trace.events, {}, &tools::TraceEvent::bytes);
  EXPECT_GE(least.bytes, 256);
  EXPECT_LT(least.bytes, 300);
  EXPECT_GT(most.bytes, 900 * kib);
  EXPECT_LE(most.bytes, mib);
}

}  // namespace
}  // namespace quarry::bench
