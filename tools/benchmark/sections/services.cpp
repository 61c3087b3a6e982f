// Programs whose requests never repeat: every allocator with no limit, and Quarry under two limits.
// The first half of each run is its warm-up, and the second is timed.

#include <cmath>

#include "benchmark/footprint.hpp"
#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

/// One way to run the services. Each has its own tables.
struct Variant {
  const char* name;

  [[nodiscard]] std::string table(const char* figure) const {
    return std::string("Services ") + name + ", " + figure;
  }
};

constexpr Variant unlimited{"with no limit"};
constexpr Variant peer_limited{"limited to cudaMallocAsync's memory"};
constexpr Variant cap_limited{"limited to 1.2 times the cap"};

constexpr const char* mean_time = "us a request";
constexpr const char* worst_time = "worst request, ms";
constexpr const char* reserved = "reserved over the cap";
constexpr const char* unserved = "requests refused or not reached";

/// The time for each half of a run.
tools::Seconds patience(const Bench& bench) {
  // RMM's pool searches its free lists linearly, and would take most of a minute. Stopping early is
  // in its favour, since its lists and its peak only grow. The other peers have time to finish.
  if (bench.contender.name == rows::rmm_pool) return bench.patience(0.5);
  return bench.patience(bench.contender.peer() ? 6 : 1.5);
}

/// Returns whether it got to the end.
bool measure(const Bench& bench, const Variant& variant, const Service& service,
             const tools::Trace& trace, const Setup& setup) {
  const Footprint footprint(bench.device);
  const auto target = bench.contender.make(setup);
  RequestPlayer player(trace, *target, batch_for(service));
  RequestTiming whole = player.play(service.requests / 2, patience(bench));
  const RequestTiming timed = player.play(service.requests / 2, patience(bench));
  whole += timed;

  const auto record = [&](const char* figure, double value) {
    bench.record(variant.table(figure), service.name, value);
  };
  record(mean_time, timed.us_per_request());
  record(worst_time, tools::milliseconds(timed.worst));
  // A run that was cut short before it filled its cap says nothing about waste.
  const bool complete = whole.requests == service.requests;
  const double over_cap = footprint.over(service.cap, *target);
  if (complete || over_cap >= 1) record(reserved, over_cap);
  if (!bench.contender.peer() || whole.refused > 0) {
    record(unserved, whole.unserved(service.requests));
  }
  if (complete) return true;
  bench.note(std::string(service.name) + ' ' + variant.name + " was cut short after " +
             std::to_string(whole.requests) + " of " + std::to_string(service.requests) +
             " requests, " + std::to_string(whole.refused) +
             " of them refused. Its figures are from the part that it played");
  return false;
}

void run(const Bench& bench) {
  const auto peer_ratio = [&](const Service& service) {
    return bench.earlier.find(unlimited.table(reserved), rows::cuda_malloc_async, service.name);
  };
  if (!bench.contender.peer() && !std::ranges::all_of(all_services(), [&](const Service& service) {
        return peer_ratio(service).has_value();
      })) {
    bench.note("a limit of cudaMallocAsync's memory needs that allocator in the same run");
  }

  for (const Service& service : all_services()) {
    const tools::Trace trace = generate(service);
    Setup setup{tools::created_streams(bench.device, service.streams)};
    if (!measure(bench, unlimited, service, trace, setup) || bench.contender.peer()) continue;

    const auto measure_limited = [&](const Variant& variant, double ratio) {
      setup.limit = std::llround(ratio * static_cast<double>(service.cap));
      measure(bench, variant, service, trace, setup);
    };
    if (const Value ratio = peer_ratio(service)) measure_limited(peer_limited, *ratio);
    if (service.name != crowd_service.name) measure_limited(cap_limited, 1.2);
  }
}

Side pool_figure(const Results& results, const Variant& variant, const char* figure,
                 const Service& service) {
  return side(results, variant.table(figure), rows::pool, service.name);
}

Side cuda_malloc_async_time(const Results& results, const Service& service) {
  return side(results, unlimited.table(mean_time), rows::cuda_malloc_async, service.name);
}

/// The goals against the best peer, on the five services other than huge.
std::vector<Goal> peer_goals(const Results& results) {
  constexpr double spare_bytes = 32 * mib;
  std::vector<Goal> speeds;
  std::vector<Goal> memories;
  std::vector<double> speed_ups;
  for (const Service& service : all_services()) {
    if (service.name == huge_service.name) continue;
    const std::string name(service.name);
    speeds.push_back(ratio_at_least(name, best_peer(results, unlimited.table(mean_time), name),
                                    pool_figure(results, unlimited, mean_time, service), 1));
    if (speeds.back().value) speed_ups.push_back(*speeds.back().value);

    Side ours{"pool less 32 MiB", pool_figure(results, unlimited, reserved, service).value};
    if (ours.value) *ours.value -= spare_bytes / static_cast<double>(service.cap);
    memories.push_back(
        ratio_at_most(name, ours, best_peer(results, unlimited.table(reserved), name), 1.05));
  }
  return {
      worst_of("five services: times faster than the best peer, the least", speeds),
      {"five services: times faster than the best peer, geometric mean",
       speed_ups.size() == speeds.size() ? Value(geometric_mean(speed_ups)) : std::nullopt,
       Better::higher, 4},
      worst_of("five services: reserved over the thriftiest peer's", memories),
  };
}

std::vector<Goal> goals(const Results& results) {
  std::vector<Goal> all = peer_goals(results);
  all.push_back({"huge: reserved over the cap",
                 pool_figure(results, unlimited, reserved, huge_service).value, Better::lower,
                 1.25});
  all.push_back(ratio_at_most("huge: time over cudaMallocAsync's",
                              pool_figure(results, unlimited, mean_time, huge_service),
                              cuda_malloc_async_time(results, huge_service), 0.5));

  // Adds the goal that `goal_for` holds on every service that runs in `variant`.
  const auto on_each = [&](const Variant& variant, const char* what, const auto& goal_for) {
    std::vector<Goal> parts;
    for (const Service& service : all_services()) {
      if (&variant == &cap_limited && service.name == crowd_service.name) continue;
      parts.push_back(goal_for(service));
      parts.back().name = service.name;
    }
    all.push_back(worst_of(std::string("services ") + variant.name + ": " + what, parts));
  };
  const auto at_most = [&](const Variant& variant, const char* figure, double bound) {
    on_each(variant, figure, [&](const Service& service) {
      return Goal{"", pool_figure(results, variant, figure, service).value, Better::lower, bound};
    });
  };
  on_each(peer_limited, "time over that peer's", [&](const Service& service) {
    return ratio_at_most("", pool_figure(results, peer_limited, mean_time, service),
                         cuda_malloc_async_time(results, service), 1);
  });
  on_each(cap_limited, "time over that with no limit", [&](const Service& service) {
    return ratio_at_most("", pool_figure(results, cap_limited, mean_time, service),
                         pool_figure(results, unlimited, mean_time, service), 10);
  });
  for (const Variant* variant : {&unlimited, &peer_limited, &cap_limited}) {
    at_most(*variant, unserved, 0);
    at_most(*variant, worst_time, worst_request_bound_ms);
  }
  return all;
}

}  // namespace

const Section services_section{"services", main_contenders, run, goals};

}  // namespace quarry::bench
