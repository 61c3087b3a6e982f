// Time and memory on the logs of real programs. No kernel runs.

#include <array>
#include <map>

#include "benchmark/footprint.hpp"
#include "benchmark/section.hpp"
#include "command/replay/player.hpp"

namespace quarry::bench {
namespace {

constexpr const char* warm_table = "Warm replay, ns an event";
constexpr const char* created_table = "Warm replay with every stream a created one, ns an event";
constexpr const char* first_table = "First pass, ms";
constexpr const char* memory_table = "Peak reserved over peak live";

constexpr std::size_t first_passes = 3;
constexpr std::size_t warm_passes = 5;

double warm_ns_per_event(const Bench& bench, tools::Player& player, const Setup& setup) {
  return tools::median_of(warm_passes, bench.patience(0.12), [&] {
    tools::synchronize(setup.streams);
    return player.pass().ns_per_event();
  });
}

/// One trace's figure for each table.
std::map<std::string_view, double> measure(const Bench& bench, const tools::Trace& trace) {
  std::map<std::string_view, double> figures;
  const Setup recorded{tools::recorded_streams(bench.device, trace)};
  {
    std::unique_ptr<tools::Target> target;
    const Footprint footprint(bench.device);
    figures[first_table] = tools::median_of(first_passes, bench.patience(0.15), [&] {
      target.reset();
      const tools::Stopwatch watch;
      target = bench.contender.make(recorded);
      tools::Player(trace, *target).pass();
      return tools::milliseconds(watch.elapsed());
    });
    tools::Player player(trace, *target);
    figures[warm_table] = warm_ns_per_event(bench, player, recorded);
    figures[memory_table] = footprint.over_live(*target, trace);
  }
  const Setup created{tools::created_streams(bench.device, trace.streams)};
  const auto target = bench.contender.make(created);
  tools::Player player(trace, *target);
  player.pass();
  figures[created_table] = warm_ns_per_event(bench, player, created);
  return figures;
}

void run(const Bench& bench) {
  const std::array tables{warm_table, created_table, first_table, memory_table};
  std::map<std::string_view, std::vector<double>> rows;
  for (const auto& [name, trace] : bench.traces) {
    const auto figures = measure(bench, trace);
    for (const char* table : tables) {
      bench.record(table, name, figures.at(table));
      rows[table].push_back(figures.at(table));
    }
  }
  for (const char* table : tables) bench.record_mean(table, rows[table]);
}

std::vector<Goal> goals(const Results& results) {
  const auto mean = [&](const char* table, const char* row) {
    return side(results, table, row, mean_column);
  };
  const auto speed_up = [&](const char* name, const char* table, double bound) {
    return ratio_at_least(name + std::string(": times faster than the best peer"),
                          best_peer(results, table, mean_column), mean(table, rows::pool), bound);
  };

  Goal worst{"reserved over live: the worst trace", std::nullopt, Better::lower, 1.25};
  if (mean(memory_table, rows::pool).value) {
    const Figure most = std::ranges::max(results.row(memory_table, rows::pool), {}, &Figure::value);
    worst.value = most.value;
    worst.basis = most.column;
  }

  return {
      speed_up("warm replay, the least", warm_table, 3),
      speed_up("warm replay", warm_table, 5),
      speed_up("warm replay, the further aim", warm_table, 10),
      speed_up("warm replay on created streams", created_table, 5),
      ratio_at_most("replay on a bare cudaStream_t: time over RMM's pool",
                    mean(created_table, rows::bare_pool), mean(created_table, rows::rmm_pool), 1),
      ratio_at_most("async, warm replay: time over the bare calls", mean(warm_table, rows::async),
                    mean(warm_table, rows::cuda_malloc_async), 1.15),
      ratio_at_most("first pass: time over cudaMallocAsync's", mean(first_table, rows::pool),
                    mean(first_table, rows::cuda_malloc_async), 1.5),
      {"reserved over live: geometric mean", mean(memory_table, rows::pool).value, Better::lower,
       1.15},
      ratio_at_most("reserved over live: over cudaMallocAsync's", mean(memory_table, rows::pool),
                    mean(memory_table, rows::cuda_malloc_async), 1),
      worst,
  };
}

bool includes(const Contender& contender, const Conditions& conditions) {
  // Only a cache can be measured by what the device has left after a pass.
  const bool measurable = contender.grows && contender.name != rows::cuda_malloc;
  return measurable && (conditions.thorough || !contender.slow);
}

}  // namespace

const Section replay_section{"replay", includes, run, goals};

}  // namespace quarry::bench
