#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <map>
#include <new>
#include <stdexcept>
#include <thread>

#include "benchmark/isolation.hpp"
#include "benchmark/request_player.hpp"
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

TEST(BenchmarkIsolation, AContenderSeesWhatEarlierOnesFound) {
  const auto pass_on = [](const Bench& bench) {
    bench.record("table", "column", bench.earlier.find("table", "direct", "column").value() + 1);
  };
  Results results;
  run_isolated(find_contender("direct"), {section("a", record_one)}, {Device::host(), {}}, results);
  run_isolated(find_contender("pool"), {section("a", pass_on)}, {Device::host(), {}}, results);
  EXPECT_EQ(results.find("table", "pool", "column"), 2);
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

TEST(BenchmarkGoals, SeveralAreAsGoodAsTheWorstOfThem) {
  const Goal good{"good", 9, Better::higher, 2};
  const Goal close{"close", 2, Better::higher, 2};
  const Goal bad{"bad", 1, Better::higher, 2};
  const Goal unknown{"unknown", std::nullopt, Better::higher, 2};
  EXPECT_EQ(worst_of("", {good, close}).basis, "close");
  EXPECT_EQ(worst_of("", {good, unknown}).verdict(), "not measured");
  EXPECT_EQ(worst_of("", {good, unknown, bad}).verdict(), "missed");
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

TEST(BenchmarkWorkloads, AServiceFillsItsCapAndALongerRunStartsTheSame) {
  Service service{"", 16 * mib, kib, mib, 4, 2000};
  const tools::Trace trace = generate(service);
  EXPECT_EQ(trace.events.size(), 4000);
  EXPECT_EQ(trace.streams, 4);
  EXPECT_LE(trace.peak_live_bytes, service.cap);
  EXPECT_GT(trace.peak_live_bytes, service.cap - (64 * kib));

  service.requests *= 10;
  const tools::Trace longer = generate(service);
  for (std::size_t i = 0; i < trace.logged_events(); ++i) {
    ASSERT_EQ(trace.events[i].bytes, longer.events[i].bytes);
  }
}

TEST(BenchmarkWorkloads, PairsTakeTheStreamsInTurn) {
  const tools::Trace trace = generate_pairs(kib, 3, 4);
  std::vector<int> streams;
  for (const tools::TraceEvent& event : trace.events) streams.push_back(event.stream);
  EXPECT_THAT(streams, ElementsAre(0, 0, 1, 1, 2, 2, 0, 0));
  EXPECT_EQ(trace.peak_live_bytes, kib);
}

TEST(BenchmarkWorkloads, DriftScalesEqualSizesAlike) {
  const tools::Trace trace = generate({100, 1000, log_uniform(1, kib)});
  Random random;
  const tools::Trace drifted = with_drifted_sizes(trace, random);
  std::map<std::size_t, std::size_t> new_sizes;
  for (std::size_t i = 0; i < trace.events.size(); ++i) {
    const std::size_t before = trace.events[i].bytes;
    const std::size_t after = drifted.events[i].bytes;
    ASSERT_EQ(new_sizes.emplace(before, after).first->second, after);
    ASSERT_LE(after, before);
    ASSERT_GE(10 * after, 7 * before);
  }
  EXPECT_LT(drifted.peak_live_bytes, trace.peak_live_bytes);
}

/// Refuses every tenth request, and sleeps in the fiftieth.
class Unreliable final : public tools::InlinedTarget<Unreliable> {
 public:
  static constexpr tools::Seconds stall{0.02};

  void* allocate(std::size_t /*bytes*/, std::size_t /*stream*/) override {
    if (++requests == 50) std::this_thread::sleep_for(stall);
    if (requests % 10 == 0) throw std::bad_alloc();
    ++live;
    return this;
  }

  void deallocate(void* pointer, std::size_t /*bytes*/, std::size_t /*stream*/) override {
    if (pointer != nullptr) --live;
  }

  int requests = 0;
  int live = 0;
};

TEST(BenchmarkRequestPlayer, GoesOnAfterRefusalsAndFreesWhatWasServed) {
  const tools::Trace trace = generate(Service{"", mib, kib, 256 * kib, 1, 100});
  Unreliable target;
  {
    const RequestTiming timing = RequestPlayer(trace, target).play(232, tools::for_ever);
    EXPECT_EQ(timing.requests, 232);
    EXPECT_EQ(timing.refused, 23);
    EXPECT_GE(timing.worst, Unreliable::stall);
  }
  EXPECT_EQ(target.requests, 232);
  EXPECT_EQ(target.live, 0);
}

TEST(BenchmarkRequestPlayer, StopsWhenItsTimeIsSpent) {
  const tools::Trace trace = generate(Service{"", mib, kib, 256 * kib, 1, 100});
  Unreliable target;
  EXPECT_LE(RequestPlayer(trace, target, 1).play(100, Unreliable::stall).requests, 50);
  EXPECT_EQ(target.live, 0);
}

}  // namespace
}  // namespace quarry::bench
