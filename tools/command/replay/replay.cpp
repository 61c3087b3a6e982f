#include "command/replay/replay.hpp"

#include <quarry/spec.hpp>
#include <quarry/strategy.hpp>

#include "command/common/table.hpp"
#include "command/replay/verify.hpp"

namespace quarry::tools {
namespace {

constexpr std::size_t warm_passes = 5;
constexpr Seconds warm_budget(0.5);  // A slow strategy is timed on fewer passes, or part of one.

}  // namespace

double time_warm_passes(Player& player, const std::vector<Stream>& streams,
                        const Progress& progress) {
  progress("warm passes", 0);
  return median_of(warm_passes, warm_budget, [&] {
    synchronize(streams);
    return player.pass(warm_budget).ns_per_event();
  });
}

ReplayResult replay(const Trace& trace, Device device, const std::string& spec, bool verified,
                    const Progress& progress) {
  const std::vector<Stream> streams = recorded_streams(device, trace);
  if (verified) {
    QuarryTarget target(make_allocator(device, spec), streams);
    verify(trace, target, streams, progress);
  }

  const auto allocator = make_allocator(device, spec);
  QuarryTarget target(allocator, streams);
  Player player(trace, target);
  const Timing cold = player.pass("first pass", progress);
  const double warm = time_warm_passes(player, streams, progress);
  return {spec,
          trace.peak_live_bytes,
          allocator->stats().peak_reserved_bytes,
          milliseconds(cold.time),
          warm,
          verified};
}

std::vector<std::string> comparable_strategies(Device device) {
  const DeviceProperties properties = device.properties();
  std::vector<std::string> names{"direct"};
  if (!device.is_host()) names.emplace_back("caching");
  if (properties.memory_pools) names.emplace_back("async");
  if (properties.virtual_memory) names.emplace_back("pool");
  return names;
}

void print_comparison(std::ostream& out, const Trace& trace, Device device,
                      const std::vector<ReplayResult>& results) {
  out << trace.logged_events() << (trace.logged_events() == 1 ? " event on " : " events on ")
      << trace.used_streams << (trace.used_streams == 1 ? " stream, " : " streams, ")
      << format_size(trace.peak_live_bytes) << " live at the peak, replayed on "
      << device.to_string() << "\n\n";
  Table table{{"allocator", "peak reserved", "over live", "first pass", "warm, per event"}};
  for (const ReplayResult& result : results) {
    const double waste = static_cast<double>(result.peak_reserved_bytes) /
                         static_cast<double>(result.peak_live_bytes);
    table.push_back({result.allocator, format_size(result.peak_reserved_bytes), fixed(waste, 2),
                     fixed(result.cold_ms, 1) + " ms", fixed(result.warm_ns_per_event, 0) + " ns",
                     result.verified ? "verified" : ""});
  }
  print_table(out, table);
}

}  // namespace quarry::tools
