// The time to take 40 GiB from the device with a new allocator, as in loading a model.

#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

constexpr const char* table = "Growth from empty, ms";
constexpr const char* column = "320 blocks of 128 MiB";

constexpr std::size_t blocks = 320;
constexpr std::size_t block_bytes = 128 * mib;
constexpr std::size_t samples = 3;

void run(const Bench& bench) {
  const tools::Trace trace =
      generate(Churn{blocks, 0, [](Random&, double) { return block_bytes; }});
  const Setup setup{tools::created_streams(bench.device, 1)};
  RequestTiming all;
  std::size_t wanted = 0;
  const double time = tools::median_of(samples, bench.patience(0.6), [&] {
    const tools::Stopwatch watch;
    const auto target = bench.contender.make(setup);
    RequestPlayer player(trace, *target);
    all += player.play(blocks, bench.patience(3));
    wanted += blocks;
    return tools::milliseconds(watch.elapsed());
  });
  if (all.refused > 0) {
    bench.note("the device does not have room for it");
  } else if (all.requests < wanted) {
    bench.note("it takes too long without --thorough");
  } else {
    bench.record(table, column, time);
  }
}

std::vector<Goal> goals(const Results& results) {
  return {ratio_at_most("growth: time over cudaMallocAsync's",
                        side(results, table, rows::pool, column),
                        side(results, table, rows::cuda_malloc_async, column), 1)};
}

}  // namespace

const Section growth_section{"growth", main_contenders, run, goals};

}  // namespace quarry::bench
