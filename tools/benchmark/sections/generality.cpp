// Generated workloads unlike the traces, to show that the pool is not tuned to those alone.

#include <malloc.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "benchmark/footprint.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"
#include "command/replay/player.hpp"

namespace quarry::bench {
namespace {

constexpr const char* time_table = "Generated workloads, warm, ns an event";
constexpr const char* memory_table = "Generated workloads, peak reserved over peak live";
constexpr const char* host_table = "Generated workloads, host bytes for each live block";
constexpr std::string_view base = "base";
constexpr std::string_view tenfold = "tenfold";

std::vector<std::pair<std::string_view, Churn>> workloads() {
  constexpr std::size_t live = 10'000;
  constexpr std::size_t pairs = 40'000;
  const Sizes usual = log_uniform(256, mib);
  const Sizes bimodal = [small = log_uniform(256, 4 * kib), large = log_uniform(4 * mib, 32 * mib)](
                            Random& random, double progress) {
    return (random() % 64 == 0 ? large : small)(random, progress);
  };
  // Few of the holes that are left fit the sizes that come later.
  const Sizes growing = [first = log_uniform(4 * kib, 8 * kib)](Random& random, double progress) {
    return static_cast<std::size_t>(static_cast<double>(first(random, 0)) *
                                    std::exp2(7 * progress));
  };
  return {
      {base, {live, pairs, usual, 4}},
      {tenfold, {10 * live, 10 * pairs, usual, 4}},
      {"32 streams", {live, pairs, usual, 32}},
      {"small", {live, pairs, log_uniform(1, 64 * kib), 4}},
      {"large", {live / 10, pairs, log_uniform(mib, 32 * mib), 4}},
      {"bimodal", {live, pairs, bimodal, 4}},
      {"growing", {live, pairs, growing, 4}},
  };
}

double resident_bytes() {
  malloc_trim(0);
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

void measure(const Bench& bench, std::string_view name, const Churn& churn) {
  const tools::Trace trace = generate(churn);
  const Setup setup{tools::created_streams(bench.device, trace.streams)};
  const Footprint footprint(bench.device);
  const auto target = bench.contender.make(setup);
  tools::Player player(trace, *target);

  const double resident_before = resident_bytes();
  const tools::Seconds patience = bench.patience(bench.contender.peer() ? 0.5 : 5);
  if (player.advance(trace.logged_events(), patience).events < trace.logged_events()) {
    bench.note(std::string(name) + " takes too long without --thorough");
    return;
  }
  bench.record(host_table, name,
               (resident_bytes() - resident_before) / static_cast<double>(churn.live));
  player.advance(trace.closing_frees);

  bench.record(time_table, name, tools::median_of(5, bench.patience(0.2), [&] {
                 tools::synchronize(setup.streams);
                 return player.pass().ns_per_event();
               }));
  bench.record(memory_table, name, footprint.over_live(*target, trace));
}

void run(const Bench& bench) {
  for (const auto& [name, churn] : workloads()) {
    if (name == tenfold && bench.contender.peer() && !bench.thorough) continue;
    measure(bench, name, churn);
  }
}

/// "Level" is taken to mean within a factor of two, which leaves room for cache misses.
std::vector<Goal> goals(const Results& results) {
  const auto over_base = [&](const std::string& what, const char* table,
                             std::string_view workload) {
    return ratio_at_most(std::string(workload) + " workload: " + what + " over the base's",
                         {std::string(workload), results.find(table, rows::pool, workload)},
                         {std::string(base), results.find(table, rows::pool, base)}, 2);
  };
  std::vector<Goal> all{over_base("host memory for each block", host_table, tenfold)};
  for (const auto& [name, churn] : workloads()) {
    if (name != base) all.push_back(over_base("time for each event", time_table, name));
  }
  return all;
}

bool includes(const Contender& contender, const Conditions& /*conditions*/) {
  return contender.name == rows::pool || contender.name == rows::cuda_malloc_async;
}

}  // namespace

const Section generality_section{"generality", includes, run, goals};

}  // namespace quarry::bench
