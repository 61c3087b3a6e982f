#include "platform/other_contexts.hpp"

#include <quarry/error.hpp>

#include "platform/capture.hpp"
#include "platform/stream_state.hpp"

namespace quarry::detail {
namespace {

struct StreamContext {
  explicit StreamContext(CUstream stream) noexcept {
    driver.cuStreamGetCtx(stream, &context, &green);
  }

  CUcontext context = nullptr;  ///< The primary one, if there is a green one.
  CUgreenCtx green = nullptr;   ///< A wait for the device covers its work too.
};

bool has_other_context_current(const Epoch& epoch) noexcept {
  CUcontext context = nullptr;
  CUdevice device = 0;
  return driver.cuCtxGetCurrent(&context) == CUDA_SUCCESS && context != nullptr &&
         context != epoch.context() && driver.cuCtxGetDevice(&device) == CUDA_SUCCESS &&
         device == epoch.ordinal();
}

}  // namespace

bool runs_in(const Epoch& epoch, StreamRef stream) noexcept {
  if (epoch.is_host()) return true;
  if (is_default_stream(stream)) return !has_other_context_current(epoch);
  // A `Stream` was checked when it was opened.
  return StreamAccess::state(stream) != nullptr || StreamContext(stream).context == epoch.context();
}

void require_servable(const Epoch& epoch, StreamRef stream) {
  if (runs_in(epoch, stream)) return;
  if (!is_default_stream(stream)) {
    throw InvalidArgument("the stream is not of the primary context of " +
                          Device(epoch.ordinal()).to_string() +
                          ": it is another GPU's, or its context is from cuCtxCreate");
  }
  if (StreamContext(CU_STREAM_LEGACY).green == nullptr) {
    throw Unsupported(
        "this thread's current context is from cuCtxCreate, and Quarry serves only a device's "
        "primary context and its green contexts");
  }
  // A framework's blocks need no fence on their stream.
  if (framework_of(stream) != nullptr) return;
  throw Unsupported(
      "a green context is current, whose default stream Quarry cannot follow; "
      "use a stream from cuGreenCtxStreamCreate");
}

Device device_of_stream(Device assumed, CUstream stream) {
  if (assumed.is_host() || stream == nullptr || is_default_stream(stream) ||
      mode_of(Epoch::current(assumed), stream) != StreamMode::running) {
    return assumed;
  }
  const ContextGuard guard(StreamContext(stream).context);
  CUdevice ordinal = 0;
  check(driver.cuCtxGetDevice(&ordinal), "finding a stream's device");
  return ordinal;
}

std::shared_ptr<const Fence> fence_in_other_context(const Epoch& epoch, CUstream stream) {
  auto fence = std::make_shared<Fence>(epoch);
  if (driver.cuEventRecord(fence->event(), stream) == CUDA_SUCCESS) return fence;
  const RelaxedCapture relaxed(epoch);
  check(driver.cuStreamSynchronize(stream), "waiting for another context's stream");
  return Fence::none();
}

}  // namespace quarry::detail
