// Time and memory on the logs of real programs, with every stream a created one. No kernel runs.

#include <array>
#include <iterator>
#include <map>

#include "benchmark/footprint.hpp"
#include "benchmark/section.hpp"
#include "command/replay/player.hpp"

namespace quarry::bench {
namespace {

constexpr const char* warm_table = "Warm replay, ns an event";
constexpr const char* first_table = "First pass, ms";
constexpr const char* memory_table = "Peak reserved over peak live";
constexpr const char* legacy_table = "Warm replay with the legacy stream as recorded, ns an event";

constexpr std::size_t first_passes = 3;
constexpr std::size_t warm_passes = 5;

/// The time after which a single pass is cut short.
tools::Seconds pass_patience(const Bench& bench) { return bench.patience(2); }

double warm_ns_per_event(const Bench& bench, tools::Player& player, const Setup& setup) {
  return tools::median_of(warm_passes, bench.patience(0.12), [&] {
    tools::synchronize(setup.streams);
    return player.pass(pass_patience(bench)).ns_per_event();
  });
}

/// One trace's figure for each table, or none if a first pass was cut short.
std::map<std::string_view, double> measure(const Bench& bench, const tools::Trace& trace) {
  std::map<std::string_view, double> figures;
  {
    const Setup created{tools::created_streams(bench.device, trace.streams)};
    std::unique_ptr<tools::Target> target;
    const Footprint footprint(bench.device);
    bool complete = true;
    figures[first_table] = tools::median_of(first_passes, bench.patience(0.15), [&] {
      target.reset();
      const tools::Stopwatch watch;
      target = bench.contender.make(created);
      complete &=
          tools::Player(trace, *target).pass(pass_patience(bench)).events == trace.events.size();
      return tools::milliseconds(watch.elapsed());
    });
    if (!complete) return {};
    tools::Player player(trace, *target);
    figures[warm_table] = warm_ns_per_event(bench, player, created);
    figures[memory_table] = footprint.over(trace.peak_live_bytes, *target);
  }
  if (bench.contender.name == rows::pool) {
    const Setup recorded{tools::recorded_streams(bench.device, trace)};
    const auto target = bench.contender.make(recorded);
    tools::Player player(trace, *target);
    player.pass(pass_patience(bench));
    figures[legacy_table] = warm_ns_per_event(bench, player, recorded);
  }
  return figures;
}

void run_set(const Bench& bench, Programs programs) {
  const std::array tables{warm_table, first_table, memory_table, legacy_table};
  std::map<std::string_view, std::vector<double>> rows;
  for (const auto& [name, trace] : bench.traces_of(programs)) {
    const auto figures = measure(bench, trace);
    if (figures.empty()) bench.note(name + " takes too long without --thorough");
    for (const char* table : tables) {
      if (!figures.contains(table)) continue;
      bench.record(title(programs, table), name, figures.at(table));
      rows[table].push_back(figures.at(table));
    }
  }
  for (const char* table : tables) bench.record_mean(programs, table, rows[table]);
}

void run(const Bench& bench) {
  for (const Programs programs : all_programs) run_set(bench, programs);
}

/// The goals for time and memory, which are the same for both sets of traces.
std::vector<Goal> goals_of_set(const Results& results, Programs programs) {
  const std::string times = title(programs, warm_table);
  const auto speed_up = [&](const std::string& name, const std::string& column, double bound) {
    return ratio_at_least(name, best_peer(results, times, column),
                          side(results, times, rows::pool, column), bound);
  };
  const auto waste = [&](const std::string& name, const std::string& column, double bound) {
    return Goal{name, results.find(title(programs, memory_table), rows::pool, column),
                Better::lower, bound};
  };

  // The mean is never worse than the worst trace, and is missing if any trace is. So it makes these
  // goals "not measured" in that case.
  std::vector<std::string> columns;
  for (const Figure& figure : results.row(times, rows::pool)) columns.push_back(figure.column);
  columns.emplace_back(mean_column);
  std::vector<Goal> speeds;
  std::vector<Goal> memories;
  for (const std::string& column : columns) {
    speeds.push_back(speed_up(column, column, 3));
    memories.push_back(waste(column, column, 1.3));
  }

  std::vector<Goal> all{
      speed_up("warm replay: times faster than the best peer", mean_column, 5),
      worst_of("warm replay: times faster than the best peer, the worst trace", speeds),
      waste("reserved over live: geometric mean", mean_column, 1.1),
      worst_of("reserved over live: the worst trace", memories),
  };
  for (Goal& goal : all) goal.name = title(programs, goal.name);
  return all;
}

std::vector<Goal> goals(const Results& results) {
  const auto mean = [&](const char* table, const char* row) {
    return side(results, table, row, mean_column);
  };
  std::vector<Goal> all;
  for (const Programs programs : all_programs) {
    std::ranges::move(goals_of_set(results, programs), std::back_inserter(all));
  }
  const std::array others{
      ratio_at_most("first pass: time over PyTorch's expandable segments'",
                    mean(first_table, rows::pool), mean(first_table, rows::pytorch_expandable), 1),
      ratio_at_most("replay on lasting bare streams: time over a Stream's",
                    mean(warm_table, rows::lasting_pool), mean(warm_table, rows::pool), 1.3),
      ratio_at_most("replay on a bare cudaStream_t: time over RMM's pool",
                    mean(warm_table, rows::bare_pool), mean(warm_table, rows::rmm_pool), 1),
      ratio_at_most("async, warm replay: time over the bare calls", mean(warm_table, rows::async),
                    mean(warm_table, rows::cuda_malloc_async), 1.15),
  };
  all.insert(all.end(), others.begin(), others.end());
  return all;
}

bool includes(const Contender& contender, const Conditions& conditions) {
  // Only a cache can be measured by what the device has left after a pass.
  const bool measurable = contender.grows && contender.name != rows::cuda_malloc;
  return measurable && (conditions.thorough || !contender.slow);
}

}  // namespace

const Section replay_section{"replay", includes, run, goals};

}  // namespace quarry::bench
