// The traces with other sizes in each pass, so that remembering a layout is of no use.

#include "benchmark/footprint.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"
#include "command/replay/player.hpp"

namespace quarry::bench {
namespace {

constexpr const char* time_table = "Drift, ns an event";
constexpr const char* memory_table = "Drift, peak reserved over peak live";

constexpr std::size_t passes = 21;

struct Outcome {
  double ns_per_event;  ///< Over all passes but the first, unless there was no time for another.
  double reserved_over_live;
  bool complete;
};

Outcome measure(const Bench& bench, const tools::Trace& trace) {
  const Setup setup{tools::created_streams(bench.device, trace.streams)};
  const Footprint footprint(bench.device);
  const auto target = bench.contender.make(setup);
  Random random;
  tools::Seconds time_left = bench.patience(bench.contender.peer() ? 3 : 1.5);
  tools::Timing timed;
  std::size_t peak_live_bytes = 0;
  bool complete = true;
  for (std::size_t pass = 0; pass < passes && complete; ++pass) {
    const tools::Trace drifted = with_drifted_sizes(trace, random);
    peak_live_bytes = std::max(peak_live_bytes, drifted.peak_live_bytes);
    tools::synchronize(setup.streams);
    const tools::Timing timing = tools::Player(drifted, *target).pass(time_left);
    if (pass == 1) timed = {};
    timed = {timed.events + timing.events, timed.time + timing.time};
    time_left -= timing.time;
    complete = timing.events == drifted.events.size();
  }
  return {timed.ns_per_event(), footprint.over(peak_live_bytes, *target), complete};
}

void run_set(const Bench& bench, Programs programs) {
  std::vector<double> times;
  std::vector<double> memories;
  for (const auto& [name, trace] : bench.traces_of(programs)) {
    const Outcome outcome = measure(bench, trace);
    bench.record(title(programs, time_table), name, outcome.ns_per_event);
    times.push_back(outcome.ns_per_event);
    if (!outcome.complete) bench.note(name + " was cut short; --thorough plays every pass");
    // The peak of a part of the passes flatters an allocator, which only a peer is allowed.
    if (!outcome.complete && !bench.contender.peer()) continue;
    bench.record(title(programs, memory_table), name, outcome.reserved_over_live);
    memories.push_back(outcome.reserved_over_live);
  }
  bench.record_mean(programs, time_table, times);
  bench.record_mean(programs, memory_table, memories);
}

void run(const Bench& bench) {
  for (const Programs programs : all_programs) run_set(bench, programs);
}

std::vector<Goal> goals(const Results& results) {
  std::vector<Goal> all;
  for (const Programs programs : all_programs) {
    const std::string times = title(programs, time_table);
    const std::string memories = title(programs, memory_table);
    all.push_back(ratio_at_least(title(programs, "drift: times faster than the best peer"),
                                 best_peer(results, times, mean_column),
                                 side(results, times, rows::pool, mean_column), 4));
    all.push_back(ratio_at_most(title(programs, "drift: reserved over cudaMallocAsync's"),
                                side(results, memories, rows::pool, mean_column),
                                side(results, memories, rows::cuda_malloc_async, mean_column), 1));
  }
  return all;
}

}  // namespace

const Section drift_section{"drift", main_contenders, run, goals};

}  // namespace quarry::bench
