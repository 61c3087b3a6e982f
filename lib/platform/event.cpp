#include <cstdint>
#include <optional>

#include <quarry/error.hpp>
#include <quarry/event.hpp>

#include "platform/capture.hpp"
#include "platform/stream_state.hpp"

namespace quarry {
namespace {

/// The capture that work on `stream` goes into, if any.
std::optional<std::uint64_t> capture_of(const Stream& stream) {
  if (!detail::require_usable(stream).is_capturing) return std::nullopt;
  return detail::capture_info(stream).id;
}

}  // namespace

struct Event::State {
  explicit State(const Stream& stream)
      : epoch(detail::live_epoch(stream)),
        capture(capture_of(stream)),
        fence(epoch, CU_EVENT_DEFAULT) {
    fence.record(stream);
  }

  /// The fence, for the host to query or wait for. Throws if the event exists only in a graph.
  [[nodiscard]] const detail::Fence& real_fence() const {
    epoch.require("event");
    if (!capture) return fence;
    throw Unsupported("this event was captured into a graph, so only a stream can wait for it");
  }

  detail::Epoch epoch;
  std::optional<std::uint64_t> capture;
  detail::Fence fence;
  std::chrono::steady_clock::time_point host_time = std::chrono::steady_clock::now();
};

Event::Event(const Stream& stream) : state_(std::make_shared<State>(stream)) {}

bool Event::done() const { return state_->real_fence().passed(); }

void Event::synchronize() const { state_->real_fence().wait(); }

std::chrono::duration<double> Event::since(const Event& earlier) const {
  earlier.synchronize();
  synchronize();
  if (state_->epoch != earlier.state_->epoch) {
    throw InvalidArgument("cannot take the time between events of two different devices");
  }
  if (state_->epoch.is_host()) return state_->host_time - earlier.state_->host_time;
  const detail::RelaxedCapture relaxed(state_->epoch);
  float milliseconds = 0;
  detail::check(detail::driver.cuEventElapsedTime(&milliseconds, earlier.get(), get()),
                "timing two events");
  return std::chrono::duration<double, std::milli>(milliseconds);
}

cudaEvent_t Event::get() const noexcept { return state_->fence.event(); }

void Stream::wait(const Event& event) const {
  const Event::State& state = *event.state_;
  state.epoch.require("event");
  const std::optional<std::uint64_t> capture = capture_of(*this);
  if (capture && !state.capture && event.done()) return;
  // A stream that waits for a captured event joins the capture, which a default one cannot.
  if (capture ? capture != state.capture
              : state.capture && (device_.is_host() || handle_ == cudaStreamLegacy)) {
    throw Unsupported("a graph capture cannot be ordered with unfinished work outside it");
  }
  state.fence.hold_back(detail::live_epoch(*this), handle_);
}

}  // namespace quarry
