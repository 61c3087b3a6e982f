// Sizes and counts far beyond the usual ones, where an allocator may slow down all at once: many
// small blocks, large trims, many streams, and huge blocks with next to no room.

#include <array>
#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include "benchmark/footprint.hpp"
#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"
#include "command/replay/player.hpp"

namespace quarry::bench {
namespace {

using tools::Seconds;

constexpr const char* fill_table = "Cliffs: filling a new allocator, ms";
constexpr const char* trim_table = "Cliffs: trimming it, ms";
constexpr const char* beside_table = "Cliffs: another thread's worst request during the trim, ms";
constexpr const char* streams_table = "Cliffs: a pair, ns";
constexpr const char* giant_table =
    "Cliffs: the giant service, with Quarry limited to cudaMallocAsync's memory";

/// Memory that is allocated, freed and trimmed.
struct Fill {
  const char* name;
  std::size_t total_bytes;
  std::size_t block_bytes;
};

constexpr Fill small_blocks{"16 GiB in blocks of 512 KiB", 16 * gib, 512 * kib};
constexpr Fill large_blocks{"40 GiB in blocks of 128 MiB", 40 * gib, 128 * mib};

/// Replaces random ones of 64 blocks of up to 16 MiB, on stream 1, until `stop` is set. Sets
/// `started` after its first request. Returns the time of the slowest.
Seconds worst_request(tools::Target& target, std::atomic<bool>& started,
                      const std::atomic<bool>& stop) {
  constexpr std::size_t stream = 1;
  Random random;
  const Sizes sizes = log_uniform(4 * kib, 16 * mib);
  std::array<std::pair<void*, std::size_t>, 64> blocks{};
  Seconds worst{};
  do {
    auto& [pointer, bytes] = blocks.at(random() % blocks.size());
    const tools::Stopwatch watch;
    if (pointer != nullptr) target.deallocate(pointer, bytes, stream);
    bytes = sizes(random, 0);
    pointer = target.allocate(bytes, stream);
    worst = std::max(worst, watch.elapsed());
    started = true;
  } while (!stop);
  for (const auto& [pointer, bytes] : blocks) {
    if (pointer != nullptr) target.deallocate(pointer, bytes, stream);
  }
  return worst;
}

struct Trim {
  Seconds time;
  Seconds worst_request_beside;
};

Trim trim_beside_requests(Device device, tools::Target& target) {
  std::atomic<bool> started = false;
  std::atomic<bool> trimmed = false;
  auto requests = std::async(std::launch::async, [&] {
    const DeviceGuard guard(device);
    return worst_request(target, started, trimmed);
  });
  // The future is ready this early only if the thread has failed.
  while (!started && requests.wait_for(Seconds(0)) != std::future_status::ready) {
    std::this_thread::yield();
  }
  const tools::Stopwatch watch;
  try {
    target.trim();
  } catch (...) {
    trimmed = true;
    throw;
  }
  trimmed = true;
  return {watch.elapsed(), requests.get()};
}

void measure_fill(const Bench& bench, const Fill& fill) {
  const std::size_t blocks = fill.total_bytes / fill.block_bytes;
  const tools::Trace trace =
      generate(Churn{blocks, 0, [&](Random&, double) { return fill.block_bytes; }});
  const Setup setup{tools::created_streams(bench.device, 2)};
  std::vector<double> trims;
  Seconds worst{};
  bool complete = true;
  const double fill_ms = tools::median_of(3, bench.patience(0.5), [&] {
    const auto target = bench.contender.make(setup);
    RequestPlayer player(trace, *target);
    const RequestTiming filling = player.play(blocks, bench.patience(3));
    complete &= filling.unserved(blocks) == 0;
    if (!complete) return 0.0;
    player.finish();
    tools::synchronize(setup.streams);
    const Trim trim = trim_beside_requests(bench.device, *target);
    trims.push_back(tools::milliseconds(trim.time));
    worst = std::max(worst, trim.worst_request_beside);
    return tools::milliseconds(filling.time);
  });
  if (!complete) {
    bench.note(std::string(fill.name) + " does not fit, or takes too long without --thorough");
    return;
  }
  bench.record(fill_table, fill.name, fill_ms);
  bench.record(trim_table, fill.name, tools::median(trims));
  bench.record(beside_table, fill.name, tools::milliseconds(worst));
}

constexpr std::size_t few_streams = 4;
constexpr std::size_t many_streams = 10'000;

/// The column for pairs on `used` streams in turn, while `live` streams exist and have been used.
std::string pairs_column(std::size_t used, std::size_t live) {
  return "on " + std::to_string(used) + " of " + std::to_string(live) + " streams";
}

void measure_pairs(const Bench& bench, std::size_t live) {
  const auto target = bench.contender.make({tools::created_streams(bench.device, live)});
  const auto measure = [&](std::size_t used) {
    const tools::Trace trace = generate_pairs(4 * kib, used, 2 * many_streams);
    tools::Player player(trace, *target);
    player.pass(bench.patience(1));
    bench.record(streams_table, pairs_column(used, live),
                 tools::median_of(5, bench.patience(0.2), [&] {
                   return 2 * player.pass(bench.patience(0.2)).ns_per_event();
                 }));
  };
  measure(live);
  if (live > few_streams) measure(few_streams);
}

constexpr Service giant{"giant", 30'000 * mib, 16 * mib, 2 * gib, 4, 3000};
constexpr const char* reserved_column = "reserved over the cap";
constexpr const char* unserved_column = "requests refused or not reached";
constexpr const char* worst_column = "worst request, ms";

void measure_giant(const Bench& bench) {
  Setup setup{tools::created_streams(bench.device, giant.streams)};
  if (!bench.contender.peer()) {
    const Value ratio = bench.earlier.find(giant_table, rows::cuda_malloc_async, reserved_column);
    if (!ratio) {
      bench.note("the giant service needs cudaMallocAsync in the same run");
      return;
    }
    setup.limit = std::llround(*ratio * static_cast<double>(giant.cap));
  }
  const tools::Trace trace = generate(giant);
  const Footprint footprint(bench.device);
  const auto target = bench.contender.make(setup);
  RequestPlayer player(trace, *target, 1);
  const RequestTiming timing = player.play(giant.requests, bench.patience(5));
  bench.record(giant_table, "us a request", timing.us_per_request());
  bench.record(giant_table, worst_column, tools::milliseconds(timing.worst));
  bench.record(giant_table, unserved_column, timing.unserved(giant.requests));
  bench.record(giant_table, reserved_column, footprint.over(giant.cap, *target));
  if (timing.requests < giant.requests) {
    bench.note("the giant service was cut short after " + std::to_string(timing.requests) +
               " requests, " + std::to_string(timing.refused) + " of them refused");
  }
}

void run(const Bench& bench) {
  measure_fill(bench, small_blocks);
  measure_fill(bench, large_blocks);
  measure_giant(bench);
  if (bench.contender.peer()) return;
  measure_pairs(bench, few_streams);
  measure_pairs(bench, many_streams);
}

std::vector<Goal> goals(const Results& results) {
  const auto at_most = [&](std::string name, const char* table, const char* column, double bound) {
    return Goal{std::move(name), results.find(table, rows::pool, column), Better::lower, bound};
  };
  const auto pair_among_many = [&](std::size_t used) {
    const auto time = [&](const std::string& column) {
      return Side{column, results.find(streams_table, rows::pool, column)};
    };
    const std::string column = pairs_column(used, many_streams);
    return ratio_at_most("a pair " + column + ": time over that with few", time(column),
                         time(pairs_column(few_streams, few_streams)), 2);
  };
  return {
      ratio_at_most("many small blocks: time over cudaMallocAsync's",
                    side(results, fill_table, rows::pool, small_blocks.name),
                    side(results, fill_table, rows::cuda_malloc_async, small_blocks.name), 2),
      at_most("beside a trim of small blocks: worst request, ms", beside_table, small_blocks.name,
              worst_request_bound_ms),
      at_most("beside a trim of large blocks: worst request, ms", beside_table, large_blocks.name,
              worst_request_bound_ms),
      pair_among_many(few_streams),
      pair_among_many(many_streams),
      at_most("giant service: requests refused or not reached", giant_table, unserved_column, 0),
      at_most("giant service: worst request, ms", giant_table, worst_column,
              worst_request_bound_ms),
  };
}

bool includes(const Contender& contender, const Conditions& conditions) {
  return contender.name == rows::cuda_malloc_async ||
         main_contenders_but_peers(contender, conditions);
}

}  // namespace

const Section cliffs_section{"cliffs", includes, run, goals};

}  // namespace quarry::bench
