#pragma once

#include <driver_types.h>

#include <chrono>
#include <memory>
#include <utility>

#include <quarry/detail/export.hpp>
#include <quarry/stream.hpp>

namespace quarry {

/// A point in a stream's work, which can be waited for and timed. Copies share it.
class QUARRY_API Event {
 public:
  /// Marks the end of the work queued on `stream` so far.
  explicit Event(const Stream& stream);

  /// Whether that work has finished.
  [[nodiscard]] bool done() const;

  /// Blocks until that work has finished.
  void synchronize() const;

  /// Waits for both events, which must be of one device, and returns the time between them.
  [[nodiscard]] std::chrono::duration<double> since(const Event& earlier) const;

  /// The CUDA handle; null on the host device.
  [[nodiscard]] cudaEvent_t get() const noexcept;

 private:
  friend class Stream;
  struct State;

  std::shared_ptr<State> state_;
};

/// Measures how long a stream takes over its work.
class Timer {
 public:
  /// Starts timing after the work already queued on `stream`.
  explicit Timer(Stream stream) : stream_(std::move(stream)), start_(stream_) {}

  /// Starts again from zero.
  void restart() { start_ = Event(stream_); }

  /// Waits for the work queued so far and returns the time since the start.
  [[nodiscard]] std::chrono::duration<double> elapsed() const {
    return Event(stream_).since(start_);
  }

 private:
  Stream stream_;
  Event start_;
};

}  // namespace quarry
