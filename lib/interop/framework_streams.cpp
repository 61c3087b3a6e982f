// Which requests of PyTorch or CuPy count as being on the same stream.

#include <algorithm>
#include <map>
#include <tuple>

#include <quarry/detail/frameworks.hpp>

#include "platform/capture.hpp"
#include "platform/other_contexts.hpp"
#include "platform/stream_state.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {
namespace {

/// The streams that have ended and whose freed blocks no other has taken over yet.
class EndedStreams {
 public:
  using Handle = std::tuple<Framework, int, CUstream>;

  static EndedStreams& get() {
    static auto* const instance = new EndedStreams;  // Arrays are made while the process exits.
    return *instance;
  }

  void add(const Handle& handle, std::uint64_t key, PendingWork work) {
    const std::scoped_lock lock(mutex_);
    streams_.emplace(handle, Ended{key, std::move(work)});
  }

  /// The key of one that had this handle and has finished its work.
  std::optional<std::uint64_t> take_key(const Handle& handle) {
    const std::scoped_lock lock(mutex_);
    const auto [first, last] = streams_.equal_range(handle);
    const auto finished =
        std::find_if(first, last, [](const auto& each) { return each.second.work.is_finished(); });
    return finished != last ? std::optional(streams_.extract(finished).mapped().key) : std::nullopt;
  }

 private:
  struct Ended {
    std::uint64_t key;
    PendingWork work;
  };

  Mutex mutex_;
  std::multimap<Handle, Ended> streams_;
};

// A new stream may get the handle of a destroyed one that is still busy, so CUDA's ID is better.
// But asking for that would ruin a capture.
std::uint64_t key_of(Framework framework, const Epoch& epoch, CUstream handle, bool is_running) {
  constexpr std::uint64_t by_id = std::uint64_t{1} << 61U;
  constexpr std::uint64_t by_handle = std::uint64_t{3} << 60U;
  const auto own = static_cast<std::uint64_t>(framework);
  if (is_running && handle != CU_STREAM_LEGACY) {
    return by_id | bare_stream_key(epoch, handle) << 1U | own;
  }
  return by_handle | reinterpret_cast<std::uintptr_t>(handle) << 1U | own;
}

}  // namespace

Stream framework_stream(Framework framework, Device device, cudaStream_t handle,
                        StreamLifetime lifetime) {
  const Epoch epoch = Epoch::current(device);
  if (handle == nullptr) handle = CU_STREAM_LEGACY;
  const bool is_running = mode_of(epoch, handle) == StreamMode::running;
  FrameworkStream stream{
      .key = key_of(framework, epoch, handle, is_running),
      // Only its own thread can name a per-thread stream, and any thread may free.
      .outlives_its_blocks =
          handle == CU_STREAM_LEGACY ||
          (lifetime == StreamLifetime::outlives_its_blocks && handle != CU_STREAM_PER_THREAD)};
  if (is_running && !is_default_stream(handle)) {
    require_servable(epoch, handle);
    if (stream.outlives_its_blocks) {
      stream.key =
          EndedStreams::get().take_key({framework, device.ordinal(), handle}).value_or(stream.key);
    }
  }
  return StreamState::open(device, epoch, handle, false, stream);
}

void end_framework_stream(Framework framework, const Stream& stream) {
  StreamState& state = *StreamAccess::state(stream);
  EndedStreams::get().add({framework, stream.device().ordinal(), stream.get()}, state.key(),
                          PendingWork(state.epoch(), state.fence()));
}

}  // namespace quarry::detail
