#pragma once

#include <cstddef>
#include <vector>

#include "benchmark/workloads.hpp"
#include "command/common/timing.hpp"
#include "command/replay/target.hpp"

namespace quarry::bench {

/// The most that any request may take.
inline constexpr double worst_request_bound_ms = 20;

/// What some requests took. A request is an allocation with the frees that come before it.
struct RequestTiming {
  std::size_t requests = 0;
  std::size_t refused = 0;
  tools::Seconds time{};
  tools::Seconds worst{};  ///< Of the slowest batch, so no single request took longer.

  RequestTiming& operator+=(const RequestTiming& other);

  [[nodiscard]] double us_per_request() const {
    return time.count() * 1e6 / static_cast<double>(requests);
  }

  /// How many of `wanted` requests were refused, or not reached in time.
  [[nodiscard]] double unserved(std::size_t wanted) const {
    return static_cast<double>(wanted - requests + refused);
  }
};

/// Reading the clock takes a tenth of a fast request's time, and under 1% of this many's.
inline constexpr std::size_t usual_batch = 16;

/// How many of a service's requests to time together. Huge blocks take long enough one by one.
[[nodiscard]] inline std::size_t batch_for(const Service& service) {
  return service.least_bytes >= huge_service.least_bytes ? 1 : usual_batch;
}

/// Plays a trace against a target, round and round, and times each batch of requests. Unlike
/// `tools::Player`, it goes on after a refusal: the block is then null, and is freed as such.
///
/// Its alignment keeps the players of different threads off each other's cache lines.
class alignas(128) RequestPlayer {
 public:
  /// The trace, which has at least one request, and the target must outlive it.
  RequestPlayer(const tools::Trace& trace, tools::Target& target, std::size_t batch = usual_batch);

  /// Frees the blocks that are live.
  ~RequestPlayer();

  RequestPlayer(const RequestPlayer&) = delete;
  RequestPlayer& operator=(const RequestPlayer&) = delete;

  /// Plays batches until `requests` are done or `budget` is spent, but at least one.
  RequestTiming play(std::size_t requests, tools::Seconds budget);

  /// Plays the rest of the trace untimed, so that nothing is live.
  void finish();

  /// How many requests the trace has.
  [[nodiscard]] std::size_t requests() const { return requests_; }

 private:
  /// Returns how many requests were refused.
  std::size_t play_until(const tools::TraceEvent* end);

  const tools::Trace& trace_;
  tools::Target& target_;
  std::size_t batch_;
  std::size_t requests_ = 0;
  std::vector<const tools::TraceEvent*> batch_ends_;
  std::size_t next_batch_ = 0;
  const tools::TraceEvent* next_;
  std::vector<void*> slots_;
};

}  // namespace quarry::bench
