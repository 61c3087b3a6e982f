// The host's cost of a free and an allocation, on one thread and on several. Every stream is a
// created one.

#include <barrier>
#include <deque>
#include <future>
#include <limits>

#include <quarry/context.hpp>
#include <quarry/strategy.hpp>

#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"
#include "command/replay/player.hpp"

namespace quarry::bench {
namespace {

using tools::Seconds;
using tools::Timing;

constexpr const char* time_table = "Host time for a free and an allocation, ns";
constexpr const char* rate_table = "Threads with a stream each, million pairs a second in all";
constexpr const char* buffer_row = "pool, ctx.allocate<T>";
constexpr const char* one_thread = "1 thread";
constexpr const char* eight_threads = "8 threads";

constexpr std::size_t samples = 5;
constexpr Seconds sample_time(0.025);
constexpr std::size_t pair_bytes = 4 * kib;
constexpr std::size_t endless = std::numeric_limits<std::size_t>::max();

void measure_churn(const Bench& bench, const char* column, const Churn& churn) {
  const tools::Trace trace = generate(churn);
  const auto target = bench.contender.make({tools::created_streams(bench.device, 1)});
  tools::Player player(trace, *target);
  if (player.advance(churn.live, bench.patience(2)).events < churn.live) {
    bench.note(std::string(column) + " needs --thorough: the blocks take too long to allocate");
    return;
  }
  // Half of the pairs bring the free lists to their steady state, and the rest are timed. An
  // allocator that runs out of time first is timed on shorter lists, which is in its favour.
  player.advance(churn.pairs, bench.patience(churn.live > 1000 ? 0.4 : 0.1));
  bench.record(time_table, column, tools::median_of(samples, tools::for_ever, [&] {
                 return 2 * player.advance(churn.pairs / samples, sample_time).ns_per_event();
               }));
}

/// Million pairs a second in all, when `work(thread)` runs on every thread at once.
double throughput(Device device, std::size_t threads,
                  const std::function<Timing(std::size_t)>& work) {
  struct Span {
    tools::Clock::time_point start;
    tools::Clock::time_point end;
    std::size_t events;
  };
  std::barrier together(static_cast<std::ptrdiff_t>(threads));
  const auto run = [&](std::size_t thread) {
    try {
      const DeviceGuard guard(device);
      work(thread);  // Warms up.
      std::vector<Span> spans;
      while (spans.size() < samples) {
        together.arrive_and_wait();
        const auto start = tools::Clock::now();
        const std::size_t events = work(thread).events;
        spans.push_back({start, tools::Clock::now(), events});
      }
      return spans;
    } catch (...) {
      together.arrive_and_drop();
      throw;
    }
  };

  std::vector<std::future<std::vector<Span>>> running;
  while (running.size() < threads) {
    running.push_back(std::async(std::launch::async, run, running.size()));
  }
  std::vector<std::vector<Span>> finished(threads);
  std::ranges::transform(running, finished.begin(), [](auto& thread) { return thread.get(); });

  std::vector<double> rates;
  for (std::size_t i = 0; i < samples; ++i) {
    Span all{tools::Clock::time_point::max(), tools::Clock::time_point::min(), 0};
    for (const std::vector<Span>& spans : finished) {
      all = {std::min(all.start, spans[i].start), std::max(all.end, spans[i].end),
             all.events + spans[i].events};
    }
    rates.push_back(static_cast<double>(all.events) / 2e6 / Seconds(all.end - all.start).count());
  }
  return tools::median(rates);
}

double churn_throughput(const Bench& bench, std::size_t threads) {
  const auto target = bench.contender.make({tools::created_streams(bench.device, threads)});
  // The players are a cache line apart or more, since each stores its position at every event.
  struct alignas(128) Lane {
    Lane(const Churn& churn, tools::Target& target)
        : trace(generate(churn)), player(trace, target) {}
    tools::Trace trace;
    tools::Player player;
  };
  std::deque<Lane> lanes;
  while (lanes.size() < threads) {
    lanes.emplace_back(Churn{100, 30'000, log_uniform(256, mib), 1, lanes.size()}, *target);
  }
  return throughput(bench.device, threads, [&](std::size_t thread) {
    return lanes[thread].player.advance(endless, sample_time);
  });
}

double buffer_throughput(const Bench& bench, std::size_t threads) {
  const auto allocator = make_allocator(bench.device, bench.contender.spec);
  std::vector<Context> contexts;
  while (contexts.size() < threads) {
    contexts.push_back(Context::create(bench.device));
    contexts.back().set_allocator(allocator);
  }
  return throughput(bench.device, threads, [&](std::size_t thread) {
    constexpr std::size_t batch = 1024;
    const Context& context = contexts[thread];
    const tools::Stopwatch watch;
    Timing timing;
    while (timing.time < sample_time) {
      for (std::size_t i = 0; i < batch; ++i) {
        const Buffer<float> buffer = context.allocate<float>(pair_bytes / sizeof(float));
      }
      timing = {timing.events + (2 * batch), watch.elapsed()};
    }
    return timing;
  });
}

void run(const Bench& bench) {
  measure_churn(bench, "pair", {1, 200'000, [](Random&, double) { return pair_bytes; }});
  measure_churn(bench, "churn 1k", {1000, 400'000, log_uniform(256, 16 * mib)});
  bench.record(rate_table, one_thread, churn_throughput(bench, 1));
  bench.record(rate_table, eight_threads, churn_throughput(bench, 8));
  if (bench.thorough || !bench.contender.slow) {
    measure_churn(bench, "churn 100k", {100'000, 600'000, log_uniform(256, 256 * kib)});
  }

  if (bench.contender.name != rows::pool) return;
  const double alone = buffer_throughput(bench, 1);
  bench.report({time_table, buffer_row, "pair", 1e3 / alone});
  bench.report({rate_table, buffer_row, one_thread, alone});
  bench.report({rate_table, buffer_row, eight_threads, buffer_throughput(bench, 8)});
}

std::vector<Goal> goals(const Results& results) {
  const auto time = [&](const char* row, const char* column) {
    return side(results, time_table, row, column);
  };
  const auto speed_up = [&](const std::string& name, const char* row, const char* column,
                            double bound) {
    return ratio_at_least(name + ": times faster than the best peer",
                          best_peer(results, time_table, column), time(row, column), bound);
  };
  const auto scaling = [&](const std::string& name, const char* row) {
    return ratio_at_least(name + ": 8 threads' throughput over 1 thread's",
                          {eight_threads, results.find(rate_table, row, eight_threads)},
                          {one_thread, results.find(rate_table, row, one_thread)}, 5);
  };

  std::vector<Goal> all{
      speed_up("pair", rows::pool, "pair", 3),
      speed_up("churn 1k", rows::pool, "churn 1k", 6),
      speed_up("churn 100k", rows::pool, "churn 100k", 6),
      ratio_at_least("8 threads: throughput over the best peer's",
                     side(results, rate_table, rows::pool, eight_threads),
                     best_peer(results, rate_table, eight_threads, Better::higher), 20),
      scaling("pool", rows::pool),
      speed_up("pair through ctx.allocate<T>", buffer_row, "pair", 2),
      scaling("pair through ctx.allocate<T>", buffer_row),
      ratio_at_most("pair on a bare cudaStream_t: time over RMM's pool",
                    time(rows::bare_pool, "pair"), time(rows::rmm_pool, "pair"), 1),
      ratio_at_most("pair on a lasting bare stream: time over a Stream's",
                    time(rows::lasting_pool, "pair"), time(rows::pool, "pair"), 1.3),
      scaling("lasting bare streams", rows::lasting_pool),
  };
  for (const auto& [ours, bare] : {std::pair{rows::direct, rows::cuda_malloc},
                                   std::pair{rows::async, rows::cuda_malloc_async}}) {
    for (const char* column : {"pair", "churn 1k"}) {
      all.push_back(ratio_at_most(std::string(ours) + ", " + column + ": time over the bare calls",
                                  time(ours, column), time(bare, column), 1.15));
    }
  }
  return all;
}

}  // namespace

const Section calls_section{"calls", [](const Contender&, const Conditions&) { return true; }, run,
                            goals};

}  // namespace quarry::bench
