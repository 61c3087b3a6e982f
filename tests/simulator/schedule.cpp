#include "simulator/schedule.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace quarry::sim {

bool Clock::includes(WorkId work_id) const {
  const auto found = latest.find(work_id.stream);
  return found != latest.end() && found->second >= work_id.number;
}

void Clock::merge(const Clock& other) {
  for (const auto& [stream, number] : other.latest) {
    latest[stream] = std::max(latest[stream], number);
  }
  time = std::max(time, other.time);
}

WorkId Schedule::add(std::uint64_t stream, Clock& clock, std::chrono::nanoseconds duration,
                     std::function<void()> effect) {
  prune(clock);
  pending_[stream].push_back({++last_number_, std::move(effect)});
  clock.latest[stream] = last_number_;
  clock.time = std::max(clock.time, now_) + duration;
  return {stream, last_number_};
}

bool Schedule::done(WorkId work_id) const {
  const auto queue = pending_.find(work_id.stream);
  return queue == pending_.end() || queue->second.front().number > work_id.number;
}

bool Schedule::done(const Clock& clock) const {
  return std::ranges::all_of(
      clock.latest, [this](const auto& entry) { return done(WorkId{entry.first, entry.second}); });
}

void Schedule::finish(const Clock& clock) {
  std::vector<Entry> due;
  for (const auto& [stream, number] : clock.latest) {
    while (!done(WorkId{stream, number})) {
      auto& queue = pending_.at(stream);
      due.push_back(std::move(queue.front()));
      queue.pop_front();
      if (queue.empty()) pending_.erase(stream);
    }
  }
  // Work can depend only on work submitted before it.
  std::ranges::sort(due, {}, &Entry::number);
  for (const Entry& entry : due) {
    if (entry.effect) entry.effect();
  }
  now_ = std::max(now_, clock.time);
}

void Schedule::prune(Clock& clock) const {
  std::erase_if(clock.latest,
                [this](const auto& entry) { return done(WorkId{entry.first, entry.second}); });
}

}  // namespace quarry::sim
