#include "command/report/advice.hpp"

#include <algorithm>
#include <utility>

#include <quarry/spec.hpp>

#include "command/common/table.hpp"

namespace quarry::tools {
namespace {

// "About as little": a quarter more, or for a small program the few chunks that any pool holds.
std::size_t slack(std::size_t bytes) { return std::max(bytes / 4, std::size_t{64} << 20U); }

double speed(const Survey* survey) { return *survey->warm_ns_per_event; }
std::size_t memory(const Survey* survey) { return survey->peak_reserved_bytes; }
std::string speed_text(const Survey* survey) { return fixed(speed(survey), 0) + " ns"; }

}  // namespace

std::optional<std::string> tighter_pool(const std::vector<Survey>& surveys, std::size_t peak_live) {
  const auto pool = std::ranges::find(surveys, "pool", &Survey::allocator);
  if (pool == surveys.end() || !pool->warm_ns_per_event) return std::nullopt;
  if (pool->peak_reserved_bytes <= peak_live + slack(peak_live)) return std::nullopt;
  const std::size_t limit = peak_live + (slack(peak_live) / 2);
  return "pool:limit=" + std::to_string(limit >> 20U) + "MiB";
}

Advice advise(const std::vector<Survey>& surveys) {
  std::vector<const Survey*> ranking;
  for (const Survey& survey : surveys) {
    if (survey.warm_ns_per_event) ranking.push_back(&survey);
  }
  if (ranking.empty()) return {"", "No allocator got through the log."};
  // Of two that are as fast, the one that was measured first.
  std::ranges::sort(ranking, {},
                    [](const Survey* survey) { return std::pair(speed(survey), survey); });

  const Survey* fastest = ranking.front();
  const Survey* thriftiest = std::ranges::min(ranking, {}, memory);
  const std::size_t allowed = memory(thriftiest) + slack(memory(thriftiest));
  const Survey* chosen = *std::ranges::find_if(
      ranking, [&](const Survey* survey) { return memory(survey) <= allowed; });

  std::string reason = "It takes " + speed_text(chosen) + " per event and reserves " +
                       format_size(memory(chosen)) + " at most. ";
  if (Spec(chosen->allocator).text("limit")) {
    reason += "Raise its limit for a run that needs more than this log. ";
  }
  if (ranking.size() == 1) {
    reason += surveys.size() == 1 ? "No other allocator was measured."
                                  : "No other allocator got through the log.";
    return {chosen->allocator, reason};
  }
  if (chosen == fastest) {
    reason += "The next fastest, " + ranking[1]->allocator + ", takes " + speed_text(ranking[1]);
  } else {
    reason += fastest->allocator + " is faster, at " + speed_text(fastest) + ", but reserves " +
              format_size(memory(fastest) - memory(chosen)) + " more";
  }
  if (chosen == thriftiest) {
    reason += ". None reserves less.";
  } else {
    reason += ". The thriftiest, " + thriftiest->allocator + ", saves only " +
              format_size(memory(chosen) - memory(thriftiest)) + '.';
  }
  return {chosen->allocator, reason};
}

}  // namespace quarry::tools
