#include <quarry/error.hpp>
#include <quarry/stream.hpp>

#include "platform/capture.hpp"
#include "platform/other_contexts.hpp"
#include "platform/stream_state.hpp"

namespace quarry {

using detail::Epoch;
using detail::StreamAccess;
using detail::StreamState;

Epoch detail::live_epoch(const Stream& stream) {
  const StreamState* state = StreamAccess::state(stream);
  const Epoch epoch = state != nullptr ? state->epoch() : Epoch::current(stream.device());
  epoch.require("stream");
  return epoch;
}

detail::UsableStream detail::require_usable(const Stream& stream) {
  const Epoch epoch = live_epoch(stream);
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) require_servable(epoch, stream);
  if (mode != StreamMode::unusable) return {epoch, mode == StreamMode::capturing};
  throw Unsupported(stream.get() == cudaStreamLegacy
                        ? "the legacy default stream cannot be used while a blocking stream is "
                          "being captured into a graph"
                        : "the stream's graph capture has failed, and must be ended first");
}

Stream Stream::create(Device device) { return StreamState::create(device, CU_STREAM_NON_BLOCKING); }

Stream Stream::borrow(Device device, StreamRef stream) {
  const Epoch epoch = Epoch::current(device);
  if (const StreamState* state = StreamAccess::state(stream)) {
    if (state->device() == device) return state->share();
    throw InvalidArgument("a stream of " + state->device().to_string() + " cannot serve " +
                          device.to_string());
  }
  if (stream.get() == cudaStreamLegacy) return legacy(device);
  if (stream.get() == cudaStreamPerThread) {
    return device.is_host() ? legacy(device) : Stream(device, cudaStreamPerThread, nullptr);
  }
  if (device.is_host()) throw InvalidArgument("a CUDA stream cannot serve the host device");
  if (mode_of(epoch, stream) == detail::StreamMode::running) require_servable(epoch, stream);
  return StreamState::open(device, epoch, stream, false);
}

void Stream::synchronize() const {
  const auto [epoch, is_capturing] = detail::require_usable(*this);
  if (is_capturing) {
    throw Unsupported("cannot wait for a stream while it is being captured into a graph");
  }
  detail::wait_for_stream(epoch, handle_);
}

bool Stream::capturing() const {
  return detail::mode_of(detail::live_epoch(*this), handle_) == detail::StreamMode::capturing;
}

}  // namespace quarry
