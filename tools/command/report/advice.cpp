#include "command/report/advice.hpp"

#include <algorithm>
#include <utility>

#include <quarry/spec.hpp>

#include "command/common/table.hpp"

namespace quarry::tools {
namespace {

// How much more memory still counts as about the same: a quarter, and at least the 64 MiB that any
// pool may hold for a small program.
std::size_t tolerance(std::size_t bytes) { return std::max(bytes / 4, std::size_t{64} << 20U); }

double speed(const Measurement* measurement) { return *measurement->warm_ns_per_event; }
std::size_t memory(const Measurement* measurement) { return measurement->peak_reserved_bytes; }
std::string speed_text(const Measurement* measurement) {
  return fixed(speed(measurement), 0) + " ns";
}

}  // namespace

std::optional<std::string> tighter_pool(const std::vector<Measurement>& measurements,
                                        std::size_t peak_live) {
  const auto pool = std::ranges::find(measurements, "pool", &Measurement::allocator);
  if (pool == measurements.end() || !pool->warm_ns_per_event) return std::nullopt;
  if (pool->peak_reserved_bytes <= peak_live + tolerance(peak_live)) return std::nullopt;
  const std::size_t limit = peak_live + (tolerance(peak_live) / 2);
  return "pool:limit=" + std::to_string(limit >> 20U) + "MiB";
}

Advice advise(const std::vector<Measurement>& measurements) {
  std::vector<const Measurement*> ranking;
  for (const Measurement& measurement : measurements) {
    if (measurement.warm_ns_per_event) ranking.push_back(&measurement);
  }
  if (ranking.empty()) return {"", "No allocator got through the log."};
  // Of two that are as fast, the one that was measured first.
  std::ranges::sort(ranking, {}, [](const Measurement* measurement) {
    return std::pair(speed(measurement), measurement);
  });

  const Measurement* fastest = ranking.front();
  const Measurement* smallest = std::ranges::min(ranking, {}, memory);
  const std::size_t allowed = memory(smallest) + tolerance(memory(smallest));
  const Measurement* chosen = *std::ranges::find_if(
      ranking, [&](const Measurement* measurement) { return memory(measurement) <= allowed; });

  std::string reason = "It takes " + speed_text(chosen) + " per event and reserves " +
                       format_size(memory(chosen)) + " at most. ";
  if (Spec(chosen->allocator).text("limit")) {
    reason += "Raise its limit for a run that needs more than this log. ";
  }
  if (ranking.size() == 1) {
    reason += measurements.size() == 1 ? "No other allocator was measured."
                                       : "No other allocator got through the log.";
    return {chosen->allocator, reason};
  }
  if (chosen == fastest) {
    reason += "The next fastest, " + ranking[1]->allocator + ", takes " + speed_text(ranking[1]);
  } else {
    reason += fastest->allocator + " is faster, at " + speed_text(fastest) + ", but reserves " +
              format_size(memory(fastest) - memory(chosen)) + " more";
  }
  if (chosen == smallest) {
    reason += ". None reserves less.";
  } else {
    reason += ". The thriftiest, " + smallest->allocator + ", saves only " +
              format_size(memory(chosen) - memory(smallest)) + '.';
  }
  return {chosen->allocator, reason};
}

}  // namespace quarry::tools
