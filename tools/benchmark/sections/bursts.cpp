// Whether the pool's bookkeeping piles up when many streams in turn leave it many holes. It runs on
// the host device, where no driver's memory is mixed in.

#include "benchmark/process_memory.hpp"
#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

constexpr const char* table = "Bursts on the host device";
constexpr const char* resident_column = "most host memory after a burst, MiB";
constexpr const char* unserved_column = "requests refused or not reached";

constexpr std::uint16_t stream_count = 256;
constexpr std::size_t blocks = 200'000;
constexpr std::size_t burst_requests = blocks + stream_count;

void run(const Bench& bench) {
  if (!bench.device.is_host() && !bench.thorough) {
    bench.note("it takes seconds and uses no GPU, so it needs --device host or --thorough");
    return;
  }
  const Setup setup{tools::created_streams(Device::host(), stream_count)};
  const double resident_before = process_memory().resident;
  const auto target = bench.contender.make(setup);

  const tools::Seconds patience = bench.patience(30);
  const tools::Stopwatch watch;
  RequestTiming all;
  double resident = 0;
  for (std::uint16_t stream = 0; stream < stream_count && watch.elapsed() < patience; ++stream) {
    {
      const tools::Trace trace = generate_burst(blocks, stream, stream_count);
      RequestPlayer player(trace, *target);
      const RequestTiming burst = player.play(burst_requests, patience - watch.elapsed());
      if (burst.requests == burst_requests) player.finish();
      all += burst;
    }
    resident = std::max(resident, process_memory().resident - resident_before);
  }

  bench.record(table, resident_column, resident);
  bench.record(table, unserved_column, all.unserved(stream_count * burst_requests));
  if (all.requests < stream_count * burst_requests) {
    bench.note("it was cut short after " + std::to_string(all.requests / burst_requests) +
               " bursts, with " + std::to_string(all.refused) + " requests refused");
  }
}

std::vector<Goal> goals(const Results& results) {
  return {
      {"bursts: host memory, MiB", results.find(table, rows::pool, resident_column), Better::lower,
       100},
      {"bursts: requests refused or not reached", results.find(table, rows::pool, unserved_column),
       Better::lower, 0},
  };
}

}  // namespace

const Section bursts_section{"bursts", main_contenders_but_peers, run, goals};

}  // namespace quarry::bench
