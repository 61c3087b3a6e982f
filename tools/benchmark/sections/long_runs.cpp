// Each service for ten times its requests, to show that nothing creeps up. The first tenth of such
// a run is the usual one, which the end is compared with.

#include "benchmark/footprint.hpp"
#include "benchmark/process_memory.hpp"
#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

constexpr std::size_t times_longer = 10;

/// A quantity that should stay level. Its table has a row for each length of run.
struct Level {
  const char* name;
  const char* unit;
  double bound;  ///< On its growth. It leaves room for noise, and for a rarer peak in a longer run.
  double spare;  ///< Added to the usual run's figure, so that growth from next to nothing is level.

  [[nodiscard]] std::string table() const {
    return std::string("Ten times the requests, ") + name + ", " + unit;
  }
};

constexpr Level mean_time{"time", "us a request", 1.25, 0};
constexpr Level reserved{"reserved memory", "MiB", 1.05, 8};
constexpr Level addresses{"address space", "MiB", 1.05, 8};
constexpr Level resident{"resident host memory", "MiB", 1.25, 4};

constexpr const char* worst_table = "Ten times the requests, worst request, ms";
constexpr const char* unserved_table = "Ten times the requests, requests refused or not reached";

std::string usual_row(const std::string& contender) { return contender + ", usual run"; }

void measure(const Bench& bench, const Service& usual) {
  Service longer = usual;
  longer.requests *= times_longer;
  const tools::Trace trace = generate(longer);
  const Setup setup{tools::created_streams(bench.device, usual.streams)};
  const Footprint footprint(bench.device);
  const double addresses_before = process_memory().addresses;
  const auto target = bench.contender.make(setup);
  RequestPlayer player(trace, *target, batch_for(usual));
  const double resident_before = process_memory().resident;

  const auto record_levels = [&](const std::string& row, const RequestTiming& second_half) {
    const auto record = [&](const Level& level, double value) {
      bench.report({level.table(), row, std::string(usual.name), value});
    };
    const ProcessMemory now = process_memory();
    record(mean_time, second_half.us_per_request());
    record(reserved, footprint.over(mib, *target));
    record(addresses, std::max(0.0, now.addresses - addresses_before));
    record(resident, std::max(0.0, now.resident - resident_before));
  };

  RequestTiming whole = player.play(usual.requests / 2, bench.patience(1.5));
  RequestTiming warm = player.play(usual.requests / 2, bench.patience(1.5));
  record_levels(usual_row(bench.contender.name), warm);
  if (whole.requests + warm.requests == usual.requests) {
    warm += player.play((longer.requests / 2) - usual.requests, bench.patience(3));
    const RequestTiming second_half = player.play(longer.requests / 2, bench.patience(3.5));
    record_levels(bench.contender.name, second_half);
    warm += second_half;
  }
  whole += warm;

  bench.record(worst_table, usual.name, tools::milliseconds(warm.worst));
  bench.record(unserved_table, usual.name, whole.unserved(longer.requests));
  if (whole.requests < longer.requests) {
    bench.note(std::string(usual.name) + " was cut short after " + std::to_string(whole.requests) +
               " of " + std::to_string(longer.requests) + " requests");
  }
}

void run(const Bench& bench) {
  for (const Service& service : all_services()) measure(bench, service);
}

std::vector<Goal> goals(const Results& results) {
  std::vector<Goal> all;
  const auto on_each = [&](const std::string& what, const auto& goal_for) {
    std::vector<Goal> parts;
    for (const Service& service : all_services()) {
      parts.push_back(goal_for(std::string(service.name)));
    }
    all.push_back(worst_of("ten times the requests: " + what, parts));
  };
  for (const Level& level : {mean_time, reserved, addresses, resident}) {
    on_each(std::string(level.name) + " over the usual run's", [&](const std::string& service) {
      Side usual{level.spare > 0 ? "usual and spare" : "usual",
                 results.find(level.table(), usual_row(rows::pool), service)};
      if (usual.value) *usual.value += level.spare;
      return ratio_at_most(service, side(results, level.table(), rows::pool, service), usual,
                           level.bound);
    });
  }
  const auto at_most = [&](const char* what, const char* table, double bound) {
    on_each(what, [&](const std::string& service) {
      return Goal{service, results.find(table, rows::pool, service), Better::lower, bound};
    });
  };
  at_most("requests refused or not reached", unserved_table, 0);
  at_most("worst request, ms", worst_table, worst_request_bound_ms);
  return all;
}

}  // namespace

const Section long_runs_section{"generality", main_contenders_but_peers, run, goals};

}  // namespace quarry::bench
