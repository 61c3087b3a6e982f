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

/// Tells the label of each event's block, as the events go by in order.
class EventLabels {
 public:
  explicit EventLabels(const Trace& trace)
      : of_allocations_(trace.allocation_labels), by_slot_(trace.slots) {}

  std::uint32_t next(const TraceEvent& event) {
    if (event.action == Action::allocate) {
      by_slot_[event.slot] =
          allocations_ < of_allocations_.size() ? of_allocations_[allocations_] : 0;
      ++allocations_;
    }
    return by_slot_[event.slot];
  }

 private:
  const std::vector<std::uint32_t>& of_allocations_;
  std::vector<std::uint32_t> by_slot_;
  std::size_t allocations_ = 0;
};

void chart_labels(const Trace& trace, Profile& profile) {
  for (std::uint32_t label = 0; label < trace.labels.size(); ++label) {
    if (profile.by_label[label].allocations != 0) profile.label_order.push_back(label);
  }
  std::ranges::sort(profile.label_order, std::greater{}, [&](std::uint32_t label) {
    const Usage& usage = profile.by_label[label];
    return std::tuple(std::max(usage.bytes_at_peak, usage.live_bytes), usage.most_bytes, ~label);
  });

  EventLabels labels(trace);
  std::vector<std::size_t> live(trace.labels.size());
  std::size_t total = 0;
  profile.label_bytes.resize(profile.live.highs().size());
  for (std::size_t index = 0; index < trace.logged_events(); ++index) {
    const TraceEvent& event = trace.events[index];
    const std::size_t change = event.action == Action::allocate ? event.bytes : -event.bytes;
    live[labels.next(event)] += change;
    const std::size_t point = index / profile.live.step();
    total += change;
    if (total != profile.live.highs()[point]) continue;
    for (std::size_t i = 0; i < std::min(profile.label_order.size(), Profile::charted_labels);
         ++i) {
      profile.label_bytes[point].at(i) = live[profile.label_order[i]];
    }
  }
}

}  // namespace

Profile::Profile(const Trace& trace)
    : peak_event(find_peak(trace)),
      live(trace.logged_events()),
      by_stream(trace.streams),
      by_label(trace.labels.size()) {
  EventLabels labels(trace);
  std::vector<std::uint16_t> owners(trace.slots);
  Usage all;
  for (std::size_t number = 1; number <= trace.logged_events(); ++number) {
    const TraceEvent& event = trace.events[number - 1];
    if (event.action == Action::allocate) owners[event.slot] = event.stream;
    const std::uint16_t owner = owners[event.slot];

    for (Usage* group : {&all, &by_size[std::bit_width(event.bytes - 1)], &by_stream[owner],
                         &by_label[labels.next(event)], among_largest(largest, event.bytes)}) {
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
  if (trace.labels.size() > 1) chart_labels(trace, *this);
}

}  // namespace quarry::tools
