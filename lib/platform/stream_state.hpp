#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include <quarry/stream.hpp>

#include "platform/fence.hpp"
#include "platform/stream_order.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Marks a stream as PyTorch's or CuPy's. Programs on those drop arrays that other streams still
/// use. So a block that is freed on such a stream may be reused by that stream at once, and by any
/// other, or by an unmap, only behind all the work that the device had at the free.
struct FrameworkStream {
  /// Streams with the same key reuse each other's blocks. It is no key of any other kind of stream.
  std::uint64_t key = 0;
  /// If not, the stream may be destroyed by the time of a free, which then must not touch it.
  bool outlives_its_blocks = false;
  /// Whether any of its blocks may be sent to another process later, as a tensor may.
  bool sends_blocks = false;
};

/// For a stream of Quarry's that obtains memory for tensors. No tensor is freed on it, so all that
/// it gets is idle. Its key is above CUDA's stream IDs, and below those of the frameworks' streams.
inline constexpr FrameworkStream for_tensors{
    .key = std::uint64_t{1} << 60U, .outlives_its_blocks = true, .sends_blocks = true};

/// Likewise for CuPy's arrays.
inline constexpr FrameworkStream for_arrays{.key = for_tensors.key + 1,
                                            .outlives_its_blocks = true};

/// What the copies of a `Stream` share. Any thread can get a fence from it, even after the stream
/// is destroyed. So a free needs no event: one is recorded only when another stream wants the
/// memory.
class StreamState : public std::enable_shared_from_this<StreamState> {
 public:
  StreamState(Device device, const Epoch& epoch, CUstream handle,
              std::optional<FrameworkStream> framework) noexcept;

  /// Makes a state and its first `Stream`. When the last copy goes the state ends, and the CUDA
  /// stream is destroyed if it is `owned`. That also happens if this call fails.
  static Stream open(Device device, const Epoch& epoch, CUstream handle, bool owned,
                     std::optional<FrameworkStream> framework = std::nullopt);

  /// Opens a new CUDA stream with these `CU_STREAM_...` flags, or a stream of the host device.
  static Stream create(Device device, unsigned flags);

  /// Another `Stream` over this state. The caller must already hold one.
  [[nodiscard]] Stream share() const;

  /// Counts as another `Stream` over this state for as long as it is held.
  [[nodiscard]] std::shared_ptr<const void> keep_open() const noexcept { return streams_.lock(); }

  /// A fence behind all the work queued so far. Null while a capture is in the way, and for ever if
  /// none could be had when the stream ended: only `wait_for_device` can wait for that work.
  /// It records `spare`, if that is given, in place of a new event.
  [[nodiscard]] std::shared_ptr<const Fence> fence(std::shared_ptr<Fence> spare = nullptr);

  /// Whether all its work has finished. It asks only while Quarry can hold off every capture.
  [[nodiscard]] bool is_known_to_be_idle() noexcept;

  /// Empty unless it stands for a program's own stream, on which that calls `cudaFreeAsync`.
  [[nodiscard]] const std::optional<OrderedStream>& program_stream() const noexcept {
    return programs_;
  }
  void mark_as_programs();

  /// Whether it is such a stream, and `fence` would make it wait for the legacy one.
  [[nodiscard]] bool is_blocking() const noexcept {
    return programs_ && programs_->kind == OrderedStream::Kind::blocking;
  }

  /// Takes the last fence, after which the handle is not used. The last `Stream` does so.
  void end() noexcept;

  /// Whether the last `Stream` over it is gone.
  [[nodiscard]] bool ended() const noexcept { return streams_.expired(); }

  [[nodiscard]] Device device() const noexcept { return device_; }

  /// The epoch that the stream belongs to. A legacy stream belongs to every one.
  [[nodiscard]] Epoch epoch() const {
    return handle_ == CU_STREAM_LEGACY ? Epoch::current(device_) : epoch_;
  }

  [[nodiscard]] bool created_in(const Epoch& epoch) const noexcept { return epoch_ == epoch; }

  /// Whether it is a GPU's stream of that epoch, other than the legacy one, and its handle is good
  /// for as long as its blocks live. No two contexts have one ID, so one comparison tells.
  [[nodiscard]] bool is_ordinary_in(const Epoch& epoch) const noexcept {
    return ordinary_epoch_id_ == epoch.id();
  }

  /// Differs from every `bare_stream_key` and, but for a framework's, from every other state's.
  [[nodiscard]] std::uint64_t key() const noexcept { return key_; }

  /// Null unless the stream is a framework's.
  [[nodiscard]] const FrameworkStream* framework() const noexcept {
    return framework_ ? &*framework_ : nullptr;
  }

 private:
  std::shared_ptr<const Fence> record(std::shared_ptr<Fence> fence);

  const std::uint64_t key_;
  std::uint64_t ordinary_epoch_id_ = ~std::uint64_t{0};
  const Epoch epoch_;
  const Device device_;
  const std::optional<FrameworkStream> framework_;
  CUstream handle_;
  std::weak_ptr<StreamState> streams_;
  std::optional<OrderedStream> programs_;

  Mutex mutex_;
  bool ended_;  // The handle may not be used any more.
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

/// Like `live_epoch`, but also throws `Unsupported` if work would fail, would ruin a capture, or
/// would go to another stream than the caller's kernels do.
UsableStream require_usable(const Stream& stream);

/// The library's way into `StreamRef`.
struct StreamAccess {
  /// Null for a bare stream, and for `cudaStreamPerThread`, which other threads cannot reach.
  static StreamState* state(StreamRef stream) noexcept { return stream.state_; }
};

/// That of the state of a device's legacy stream.
[[nodiscard]] inline std::uint64_t legacy_stream_key(Device device) {
  return StreamAccess::state(Stream::legacy(device))->key();
}

/// Null unless `stream` is a framework's.
[[nodiscard]] inline const FrameworkStream* framework_of(StreamRef stream) noexcept {
  const StreamState* state = StreamAccess::state(stream);
  return state != nullptr ? state->framework() : nullptr;
}

}  // namespace quarry::detail
