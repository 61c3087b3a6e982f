#include <quarry/error.hpp>
#include <quarry/event.hpp>

#include "backend/capture.hpp"
#include "backend/timeline.hpp"

namespace quarry {

struct Event::State {
  explicit State(const Stream& stream)
      : epoch(detail::live_epoch(stream)), fence(epoch, CU_EVENT_DEFAULT) {
    fence.record(stream);
  }

  [[nodiscard]] const detail::Fence& live_fence() const {
    epoch.require("event");
    return fence;
  }

  detail::Epoch epoch;
  detail::Fence fence;
  std::chrono::steady_clock::time_point host_time = std::chrono::steady_clock::now();
};

Event::Event(const Stream& stream) : state_(std::make_shared<State>(stream)) {}

bool Event::done() const { return state_->live_fence().passed(); }

void Event::synchronize() const { state_->live_fence().wait(); }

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
  event.state_->live_fence().hold_back(detail::live_epoch(*this), handle_);
}

}  // namespace quarry
