#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include <quarry/stream.hpp>

#include "platform/fence.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// What the copies of a `Stream` share. Any thread can get a fence from it, even after the stream
/// is destroyed. So a free needs no event: one is recorded only when another stream wants the
/// memory.
class StreamState : public std::enable_shared_from_this<StreamState> {
 public:
  StreamState(Device device, const Epoch& epoch, CUstream handle) noexcept;

  /// Makes a state and its first `Stream`. When the last copy goes the state ends, and the CUDA
  /// stream is destroyed if it is `owned`. That also happens if this call fails.
  static Stream open(Device device, const Epoch& epoch, CUstream handle, bool owned);

  /// Opens a new CUDA stream with these `CU_STREAM_...` flags, or a stream of the host device.
  static Stream create(Device device, unsigned flags);

  /// Another `Stream` over this state. The caller must already hold one.
  [[nodiscard]] Stream share() const;

  /// Counts as another `Stream` over this state for as long as it is held.
  [[nodiscard]] std::shared_ptr<const void> keep_open() const noexcept { return streams_.lock(); }

  /// A fence behind all the work queued so far. Null while a capture is in the way, and for ever if
  /// the stream ended inside one: only `wait_for_device` can wait for that work.
  /// It records `spare`, if that is given, in place of a new event.
  [[nodiscard]] std::shared_ptr<const Fence> fence(std::shared_ptr<Fence> spare = nullptr);

  /// Whether the last `Stream` over it is gone.
  [[nodiscard]] bool ended() const noexcept { return streams_.expired(); }

  [[nodiscard]] Device device() const noexcept { return device_; }

  /// The epoch that the stream belongs to. A legacy stream belongs to every one.
  [[nodiscard]] Epoch epoch() const {
    return handle_ == CU_STREAM_LEGACY ? Epoch::current(device_) : epoch_;
  }

  [[nodiscard]] bool created_in(const Epoch& epoch) const noexcept { return epoch_ == epoch; }

  /// Differs from every other state's, and from every `bare_stream_key`.
  [[nodiscard]] std::uint64_t key() const noexcept { return key_; }

 private:
  std::shared_ptr<const Fence> record(std::shared_ptr<Fence> fence);
  void end() noexcept;

  const std::uint64_t key_;
  const Epoch epoch_;
  const Device device_;
  CUstream handle_;
  std::weak_ptr<StreamState> streams_;

  Mutex mutex_;
  bool ended_ = false;
  std::shared_ptr<const Fence> last_fence_;
};

/// A number that no other bare stream has ever had, even one with the same handle.
/// The stream must not be capturing.
[[nodiscard]] std::uint64_t bare_stream_key(const Epoch& epoch, CUstream stream);

/// The epoch to make calls on `stream` in. Throws `DeviceLost` if the stream did not survive.
[[nodiscard]] Epoch live_epoch(const Stream& stream);

/// A stream that work can be queued on.
struct UsableStream {
  Epoch epoch;
  bool is_capturing;
};

/// Like `live_epoch`, but also throws `Unsupported` if work would fail or would ruin a capture.
UsableStream require_usable(const Stream& stream);

/// The library's way into `StreamRef`.
struct StreamAccess {
  /// Null for a bare stream, and for `cudaStreamPerThread`, which other threads cannot reach.
  static StreamState* state(StreamRef stream) noexcept { return stream.state_; }
};

}  // namespace quarry::detail
