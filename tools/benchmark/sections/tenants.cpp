// Threads that share one allocator under a limit, each running a service on a stream of its own:
// by themselves, beside a thread that asks for too much, and beside one that runs the huge service.

#include <atomic>
#include <deque>
#include <future>
#include <latch>
#include <limits>
#include <new>
#include <thread>

#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

using tools::Seconds;

constexpr const char* rate_table = "Tenants, million requests a second in all";
constexpr const char* worst_table = "Tenants, worst request, ms";
constexpr const char* refused_table = "Tenants, requests refused";
constexpr const char* alone = "alone";
constexpr const char* beside_greedy = "beside a greedy thread";
constexpr const char* beside_huge = "beside huge";
constexpr const char* greedy_own = "the greedy thread's";
constexpr const char* huge_own = "huge's";

constexpr Service tenant{"tenant", 256 * mib, 4 * kib, 16 * mib, 1, 1'000'000};
constexpr std::size_t tenant_count = 8;
constexpr std::size_t warm_up_requests = 100'000;
constexpr std::size_t tenants_limit = 4 * gib;

/// Under the limit, so that it cannot be refused on sight, but more than the tenants leave.
constexpr std::size_t greedy_bytes = 3 * gib;
constexpr Seconds greedy_pause(0.02);

/// These tenants are small, so that the limit stays tight for the huge service beside them.
constexpr Service small_tenant{"small tenant", 32 * mib, 4 * kib, mib, 1, 200'000};
constexpr std::size_t small_tenant_count = 3;

/// What one thread does.
struct Job {
  std::function<void()> warm_up;
  std::function<void()> work;
  bool repeats = false;  ///< Whether it works again and again, until those that do not are done.
};

/// Gives each job a thread. Returns the time for which they worked, after all had warmed up.
Seconds run_together(Device device, const std::vector<Job>& jobs) {
  std::latch warm(std::ssize(jobs));
  std::atomic<bool> done = false;
  const auto run_job = [&](const Job& job) {
    std::optional<DeviceGuard> guard;
    try {
      guard.emplace(device);
      job.warm_up();
    } catch (...) {
      warm.count_down();
      throw;
    }
    warm.arrive_and_wait();
    const auto start = tools::Clock::now();
    job.work();
    while (job.repeats && !done) job.work();
    return start;
  };

  std::vector<std::future<tools::Clock::time_point>> threads;
  threads.reserve(jobs.size());
  for (const Job& job : jobs) threads.push_back(std::async(std::launch::async, run_job, job));
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (!jobs[i].repeats) threads[i].wait();
  }
  const auto end = tools::Clock::now();
  done = true;
  auto start = end;
  for (auto& thread : threads) start = std::min(start, thread.get());
  return end - start;
}

/// A service that one thread runs.
struct Tenant {
  Tenant(const tools::Trace& trace, tools::Target& target, std::size_t batch = usual_batch)
      : player(trace, target, batch) {}

  /// Each of the two stages ends after its requests or after `budget`.
  Job job(std::size_t untimed_requests, std::size_t timed_requests, Seconds budget) {
    return {[=, this] { timed.refused = player.play(untimed_requests, budget).refused; },
            [=, this] { timed += player.play(timed_requests, budget); }};
  }

  RequestPlayer player;
  RequestTiming timed;  ///< It also counts what was refused in the warm-up.
};

/// `count` different runs of `service`, on streams 0 and up.
std::vector<tools::Trace> generate_each(Service service, std::size_t count) {
  std::vector<std::future<tools::Trace>> running;
  for (; service.first_stream < count; ++service.first_stream) {
    running.push_back(std::async(std::launch::async, [service] { return generate(service); }));
  }
  std::vector<tools::Trace> traces(count);
  std::ranges::transform(running, traces.begin(), [](auto& thread) { return thread.get(); });
  return traces;
}

void record(const Bench& bench, const char* column, const std::deque<Tenant>& tenants,
            Seconds time) {
  RequestTiming all;
  for (const Tenant& each : tenants) all += each.timed;
  bench.record(rate_table, column, static_cast<double>(all.requests) / 1e6 / time.count());
  bench.record(worst_table, column, tools::milliseconds(all.worst));
  bench.record(refused_table, column, static_cast<double>(all.refused));
}

void measure_tenants(const Bench& bench, const std::vector<tools::Trace>& traces, bool greedy) {
  const auto target =
      bench.contender.make({tools::created_streams(bench.device, tenant_count + 1), tenants_limit});
  std::deque<Tenant> tenants;
  std::vector<Job> jobs;
  jobs.reserve(tenant_count + 1);
  for (const tools::Trace& trace : traces) {
    jobs.push_back(tenants.emplace_back(trace, *target)
                       .job(warm_up_requests, tenant.requests - warm_up_requests, Seconds(0.4)));
  }

  Seconds greedy_worst{};
  const auto ask_for_too_much = [&] {
    const tools::Stopwatch watch;
    try {
      target->deallocate(target->allocate(greedy_bytes, tenant_count), greedy_bytes, tenant_count);
    } catch (const std::bad_alloc&) {
      // As it should be.
    }
    greedy_worst = std::max(greedy_worst, watch.elapsed());
    std::this_thread::sleep_for(greedy_pause);
  };
  if (greedy) jobs.push_back({[] {}, ask_for_too_much, true});

  record(bench, greedy ? beside_greedy : alone, tenants, run_together(bench.device, jobs));
  if (greedy) bench.record(worst_table, greedy_own, tools::milliseconds(greedy_worst));
}

void measure_beside_huge(const Bench& bench) {
  const std::vector<tools::Trace> traces = generate_each(small_tenant, small_tenant_count);
  Service service = huge_service;
  service.first_stream = small_tenant_count;
  const tools::Trace huge_trace = generate(service);
  const std::size_t caps = service.cap + (small_tenant_count * small_tenant.cap);
  const auto target = bench.contender.make(
      {tools::created_streams(bench.device, small_tenant_count + 1), caps + (caps / 5)});

  Tenant huge(huge_trace, *target, batch_for(service));
  std::vector<Job> jobs{huge.job(service.requests / 2, service.requests / 2, bench.patience(1))};
  std::deque<Tenant> tenants;
  for (const tools::Trace& trace : traces) {
    constexpr std::size_t endless = std::numeric_limits<std::size_t>::max();
    constexpr Seconds slice(0.01);
    jobs.push_back(tenants.emplace_back(trace, *target).job(endless, endless, slice));
    jobs.back().repeats = true;
  }

  record(bench, beside_huge, tenants, run_together(bench.device, jobs));
  bench.record(worst_table, huge_own, tools::milliseconds(huge.timed.worst));
  bench.record(refused_table, huge_own, static_cast<double>(huge.timed.refused));
}

void run(const Bench& bench) {
  const std::vector<tools::Trace> traces = generate_each(tenant, tenant_count);
  measure_tenants(bench, traces, /*greedy=*/false);
  measure_tenants(bench, traces, /*greedy=*/true);
  measure_beside_huge(bench);
}

std::vector<Goal> goals(const Results& results) {
  const auto goal = [&](std::string name, const char* table, const char* column, Better better,
                        double bound) {
    return Goal{std::move(name), results.find(table, rows::pool, column), better, bound};
  };
  const auto at_most = [&](const char* table, const char* column, double bound) {
    return goal(column, table, column, Better::lower, bound);
  };
  constexpr double rate_bound = 15;
  return {
      goal("tenants: million requests a second", rate_table, alone, Better::higher, rate_bound),
      goal("tenants beside a greedy thread: million requests a second", rate_table, beside_greedy,
           Better::higher, rate_bound / 2),
      worst_of("tenants: worst request, ms",
               {at_most(worst_table, alone, worst_request_bound_ms),
                at_most(worst_table, beside_greedy, worst_request_bound_ms),
                at_most(worst_table, greedy_own, worst_request_bound_ms),
                at_most(worst_table, huge_own, worst_request_bound_ms)}),
      goal("other threads beside huge under a limit: worst request, ms", worst_table, beside_huge,
           Better::lower, worst_request_bound_ms),
      worst_of("tenants: requests refused",
               {at_most(refused_table, alone, 0), at_most(refused_table, beside_greedy, 0),
                at_most(refused_table, beside_huge, 0)}),
  };
}

}  // namespace

const Section tenants_section{"tenants", main_contenders_but_peers, run, goals};

}  // namespace quarry::bench
