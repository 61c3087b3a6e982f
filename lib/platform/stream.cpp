#include <map>
#include <mutex>

#include <quarry/detail/checks.hpp>
#include <quarry/error.hpp>
#include <quarry/stream.hpp>

#include "platform/capture.hpp"
#include "platform/stream_state.hpp"
#include "support/immortal.hpp"

namespace quarry {

using detail::Epoch;
using detail::StreamAccess;
using detail::StreamState;

namespace {

struct LegacyStreams {
  std::mutex mutex;
  std::map<int, Stream> by_ordinal;
};

}  // namespace

Epoch detail::live_epoch(const Stream& stream) {
  const StreamState* state = StreamAccess::state(stream);
  const Epoch epoch = state != nullptr ? state->epoch() : Epoch::current(stream.device());
  epoch.require("stream");
  return epoch;
}

void detail::check_takes_work(const Stream& stream) {
  if (mode_of(live_epoch(stream), stream) != StreamMode::barred) return;
  throw Unsupported(stream.get() == cudaStreamLegacy
                        ? "the legacy default stream cannot be used while a blocking stream is "
                          "being captured into a graph"
                        : "the stream's graph capture has failed, and must be ended first");
}

Stream Stream::create(Device device) {
  const Epoch epoch = Epoch::current(device);
  CUstream handle = nullptr;
  if (!device.is_host()) {
    const detail::ContextGuard guard(epoch);
    detail::check(detail::driver.cuStreamCreate(&handle, CU_STREAM_NON_BLOCKING),
                  "creating a stream");
  }
  return StreamState::open(device, epoch, handle, true);
}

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
  return StreamState::open(device, epoch, stream, false);
}

Stream Stream::legacy(Device device) {
  const Epoch epoch = Epoch::current(device);
  auto& streams = detail::immortal<LegacyStreams>();
  const std::scoped_lock lock(streams.mutex);
  auto found = streams.by_ordinal.find(device.ordinal());
  if (found == streams.by_ordinal.end()) {
    CUstream handle = device.is_host() ? nullptr : CU_STREAM_LEGACY;
    found = streams.by_ordinal
                .emplace(device.ordinal(), StreamState::open(device, epoch, handle, false))
                .first;
  }
  return found->second;
}

void Stream::synchronize() const {
  detail::check_takes_work(*this);
  const Epoch epoch = detail::live_epoch(*this);
  if (detail::mode_of(epoch, handle_) == detail::StreamMode::capturing) {
    throw Unsupported("cannot wait for a stream while it is being captured into a graph");
  }
  detail::drain_stream(epoch, handle_);
}

bool Stream::capturing() const {
  return detail::mode_of(detail::live_epoch(*this), handle_) == detail::StreamMode::capturing;
}

}  // namespace quarry
