#pragma once

// A program's own streams. The hooks show when one is destroyed, so each can be a `Stream`, on
// which a free needs no event.

#include <quarry/stream.hpp>

#include "platform/sight.hpp"
#include "served/gpus.hpp"

namespace quarry::detail::served {

/// What stream 0 means. The driver has a function for each meaning.
enum class StreamZero : bool { legacy, per_thread };

inline CUstream named(CUstream handle, StreamZero zero) {
  if (handle != nullptr) return handle;
  return zero == StreamZero::legacy ? CU_STREAM_LEGACY : CU_STREAM_PER_THREAD;
}

/// Whether the stream takes work now. The driver is asked even where no capture is open, since the
/// program's call must fail after a kernel's fault and in a host function.
inline bool is_running(CUstream handle) {
  unsigned long long id = 0;
  const CUresult of_context = driver.cuCtxGetId(nullptr, &id);
  if (of_context == CUDA_SUCCESS && Sight::sees_no_capture()) return true;
  CUstreamCaptureStatus status{};
  return of_context != CUDA_ERROR_NOT_PERMITTED &&
         driver.cuStreamIsCapturing(handle, &status) == CUDA_SUCCESS &&
         status == CU_STREAM_CAPTURE_STATUS_NONE;
}

struct ServedStream {
  ServedGpu* gpu = nullptr;  ///< Null if the stream is of a context that Quarry does not serve.
  StreamRef stream{nullptr};
};

/// `handle` is not 0, and is not being captured. The result lasts as long as that stream.
[[nodiscard]] ServedStream find_stream(CUstream handle);

/// Call it before a stream is destroyed.
void forget_stream(CUstream handle) noexcept;

/// Call it after a reset.
void forget_streams_of(const ServedGpu& gpu) noexcept;

}  // namespace quarry::detail::served
