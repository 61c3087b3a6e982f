#pragma once

#include <driver_types.h>

#include <memory>
#include <utility>

#include <quarry/detail/export.hpp>
#include <quarry/device.hpp>

// What stream 0 means depends on how the caller was compiled. The macro appears only in default
// arguments, which are evaluated in the caller's translation unit.
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define QUARRY_DETAIL_STREAM_ZERO cudaStreamPerThread
#else
#define QUARRY_DETAIL_STREAM_ZERO cudaStreamLegacy
#endif

namespace quarry {

class Event;
class StreamRef;

namespace detail {
class StreamState;
struct StreamAccess;
}  // namespace detail

/// A shared handle to a CUDA stream.
///
/// Quarry knows when the last copy goes, so a free on a `Stream` needs no event. That makes it
/// several times cheaper than a free on a bare `cudaStream_t`, which may vanish at any moment.
class QUARRY_API Stream {
 public:
  /// A new non-blocking stream, destroyed with its last copy.
  [[nodiscard]] static Stream create(Device device);

  /// Wraps a stream of the caller's, which must outlive every copy of the result. A `Stream` passed
  /// here is shared, not borrowed.
  [[nodiscard]] static Stream borrow(Device device, StreamRef stream);

  /// The device's legacy default stream.
  [[nodiscard]] static Stream legacy(Device device);

  /// \{
  /// Copies share the stream. A move is a copy too, so that no `Stream` is ever empty.
  Stream(const Stream&) noexcept = default;
  Stream& operator=(const Stream&) noexcept = default;
  Stream(Stream&& other) noexcept : Stream(other.device_, other.handle_, other.state_) {}
  Stream& operator=(Stream&& other) noexcept { return *this = other; }
  /// \}

  /// Whether both are the same stream of the same device.
  friend bool operator==(const Stream& a, const Stream& b) noexcept {
    return a.device_ == b.device_ &&
           (a.device_.is_host() ? a.state_ == b.state_ : a.handle_ == b.handle_);
  }

  /// Whether they are different streams.
  friend bool operator!=(const Stream& a, const Stream& b) noexcept { return !(a == b); }

  /// The CUDA handle; null on the host device.
  [[nodiscard]] cudaStream_t get() const noexcept { return handle_; }

  /// Lets kernels be launched on the stream as it is.
  operator cudaStream_t() const noexcept { return handle_; }  // NOLINT(*-explicit-*)

  /// The device that runs the stream's work.
  [[nodiscard]] Device device() const noexcept { return device_; }

  /// Blocks until the work queued so far has finished.
  void synchronize() const;

  /// Holds later work on this stream back until `event` has happened. Does not block the caller.
  void wait(const Event& event) const;

  /// Whether the stream is being captured into a CUDA graph.
  [[nodiscard]] bool capturing() const;

 private:
  friend class StreamRef;
  friend class detail::StreamState;

  Stream(Device device, cudaStream_t handle, std::shared_ptr<detail::StreamState> state) noexcept
      : state_(std::move(state)), handle_(handle), device_(device) {}

  std::shared_ptr<detail::StreamState> state_;
  cudaStream_t handle_;
  Device device_;
};

/// A parameter that takes a `Stream` or a bare `cudaStream_t`. It owns nothing.
class StreamRef {
 public:
  /// Refers to `stream`.
  StreamRef(const Stream& stream) noexcept  // NOLINT(*-explicit-*)
      : handle_(stream.handle_), state_(stream.state_.get()) {}

  /// Refers to a bare stream. Leave `zero` alone: it says what stream 0 means to the caller.
  StreamRef(cudaStream_t stream,  // NOLINT(*-explicit-*)
            cudaStream_t zero = QUARRY_DETAIL_STREAM_ZERO) noexcept
      : handle_(stream != nullptr ? stream : zero) {}

  /// The CUDA handle. On a GPU it is never 0: a default stream is named explicitly.
  [[nodiscard]] cudaStream_t get() const noexcept { return handle_; }

  /// Lets it be passed to CUDA calls as it is.
  operator cudaStream_t() const noexcept { return handle_; }  // NOLINT(*-explicit-*)

 private:
  friend struct detail::StreamAccess;

  cudaStream_t handle_;
  detail::StreamState* state_ = nullptr;
};

}  // namespace quarry
