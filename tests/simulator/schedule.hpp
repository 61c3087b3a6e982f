#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>

namespace quarry::sim {

/// Names a piece of queued work. Numbers rise in the order of submission, across all streams.
struct WorkId {
  std::uint64_t stream = 0;
  std::uint64_t number = 0;
};

/// A vector clock: all the work that happens before some point.
struct Clock {
  std::map<std::uint64_t, std::uint64_t> latest;  ///< The last `WorkId::number`, by stream ID.
  std::chrono::nanoseconds time{};                ///< When that work ends.

  [[nodiscard]] bool includes(WorkId work_id) const;
  void merge(const Clock& other);
};

/// The work that has been queued and not yet waited for.
///
/// Work runs only when the host waits for it, so whatever has run is known to come before whatever
/// is queued next. Clocks therefore need to remember pending work alone, and stay small.
class Schedule {
 public:
  /// Queues `effect` on a stream, and advances the stream's `clock` past it.
  WorkId add(std::uint64_t stream, Clock& clock, std::chrono::nanoseconds duration,
             std::function<void()> effect);

  [[nodiscard]] bool done(WorkId work_id) const;
  [[nodiscard]] bool done(const Clock& clock) const;

  /// Runs the work that `clock` includes, and no other.
  void finish(const Clock& clock);

  /// Drops the entries of `clock` whose work has run.
  void prune(Clock& clock) const;

  [[nodiscard]] std::chrono::nanoseconds now() const { return now_; }

 private:
  struct Entry {
    std::uint64_t number = 0;
    std::function<void()> effect;
  };

  std::map<std::uint64_t, std::deque<Entry>> pending_;
  std::uint64_t last_number_ = 0;
  std::chrono::nanoseconds now_{};
};

}  // namespace quarry::sim
