// Whether small blocks that outlive their large neighbours keep a large request from being served.

#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

constexpr const char* table = "Survivors under a limit of 4 GiB";
constexpr const char* before_column = "pairs' requests refused";
constexpr const char* served_column = "3 GiB then served";
constexpr const char* time_column = "that request, ms";

void run(const Bench& bench) {
  const tools::Trace trace = generate_survivors(3 * gib);
  const auto target = bench.contender.make({tools::created_streams(bench.device, 1), 4 * gib});
  RequestPlayer player(trace, *target, 1);
  const RequestTiming pairs = player.play(player.requests() - 1, bench.patience(3));
  if (pairs.requests < player.requests() - 1) {
    bench.note("the pairs take too long without --thorough");
    return;
  }
  const RequestTiming last = player.play(1, tools::for_ever);
  bench.record(table, before_column, static_cast<double>(pairs.refused));
  bench.record(table, served_column, last.refused == 0 ? 1 : 0);
  bench.record(table, time_column, tools::milliseconds(last.time));
}

std::vector<Goal> goals(const Results& results) {
  return {
      {"survivors: requests refused before 3 GiB", results.find(table, rows::pool, before_column),
       Better::lower, 0},
      {"survivors: 3 GiB is then served", results.find(table, rows::pool, served_column),
       Better::higher, 1},
      {"survivors: that request, ms", results.find(table, rows::pool, time_column), Better::lower,
       worst_request_bound_ms},
  };
}

}  // namespace

const Section survivors_section{"survivors", main_contenders_but_peers, run, goals};

}  // namespace quarry::bench
