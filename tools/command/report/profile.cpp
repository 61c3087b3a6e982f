#include "command/report/profile.hpp"

#include <bit>
#include <cstdint>
#include <iterator>

namespace quarry::tools {
namespace {

std::size_t find_peak(const Trace& trace) {
  std::size_t live = 0;
  std::size_t played = 0;
  while (live != trace.peak_live_bytes) {
    const TraceEvent& event = trace.events[played++];
    live = event.action == Action::allocate ? live + event.bytes : live - event.bytes;
  }
  return played;
}

/// The entry for `bytes`, or null if it is not among the largest sizes so far.
Usage* among_largest(decltype(Profile::largest)& largest, std::size_t bytes) {
  if (largest.size() == Profile::largest_sizes && bytes < largest.rbegin()->first) return nullptr;
  Usage* usage = &largest[bytes];
  if (largest.size() > Profile::largest_sizes) largest.erase(std::prev(largest.end()));
  return usage;
}

}  // namespace

Profile::Profile(const Trace& trace)
    : peak_event(find_peak(trace)), live(trace.logged_events()), by_stream(trace.streams) {
  std::vector<std::uint16_t> owners(trace.slots);
  Usage all;
  for (std::size_t number = 1; number <= trace.logged_events(); ++number) {
    const TraceEvent& event = trace.events[number - 1];
    if (event.action == Action::allocate) owners[event.slot] = event.stream;
    const std::uint16_t owner = owners[event.slot];

    for (Usage* group : {&all, &by_size[std::bit_width(event.bytes - 1)], &by_stream[owner],
                         among_largest(largest, event.bytes)}) {
      if (group == nullptr) continue;
      if (event.action == Action::allocate) {
        if (group->allocations++ == 0) group->first_event = number;
        group->live_bytes += event.bytes;
        group->most_bytes = std::max(group->most_bytes, group->live_bytes);
      } else {
        group->live_bytes -= event.bytes;
        if (event.stream != owner) ++group->freed_elsewhere;
      }
      if (number <= peak_event) group->bytes_at_peak = group->live_bytes;
    }
    live.append(all.live_bytes);
  }
}

}  // namespace quarry::tools
