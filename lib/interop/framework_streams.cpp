// Which requests of PyTorch or CuPy count as being on the same stream.
//
// Their own pools go by the handle. So a new stream that gets a destroyed one's handle takes over
// its freed blocks, and a program with a stream for each batch stays level. Here a stream takes
// over from any that was destroyed before it was created, but only once that one's work has
// finished.

#include <algorithm>
#include <array>
#include <bitset>
#include <list>
#include <map>
#include <utility>

#include <quarry/detail/frameworks.hpp>

#include "platform/capture.hpp"
#include "platform/other_contexts.hpp"
#include "platform/stream_state.hpp"
#include "support/log.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {
namespace {

/// A stream that is destroyed without notice leaves no fence. After this many, a new stream waits
/// for the device, or their memory would pile up until the device is full.
constexpr std::size_t most_unfenced_streams = 16;

/// CUDA's stream IDs rise in the order of creation. Asking for one would ruin a capture.
using StreamId = std::optional<std::uint64_t>;

/// Gives the keys of one framework's streams on one GPU. Thread-safe.
class StreamKeys {
 public:
  static StreamKeys& of(Framework framework, Device device) {
    // Never destroyed, since arrays are made while the process exits.
    static auto* const all = new std::array<std::array<StreamKeys, max_gpus>, 2>;
    return all->at(static_cast<std::size_t>(framework)).at(device.ordinal());
  }

  std::uint64_t key_of(const Epoch& epoch, const void* handle, StreamId id) {
    if (const std::optional<std::uint64_t> key = find(epoch, handle, id)) return *key;
    if (id && has_too_many_unfenced()) wait_for_device(epoch);
    const std::scoped_lock lock(mutex_);
    const auto can_follow = [&](const Ended& each) {
      return id && *id >= each.next_id && each.work.is_finished();
    };
    const auto ended = std::ranges::find_if(ended_, can_follow);
    const auto [live, is_new] =
        live_.try_emplace(handle, id, ended != ended_.end() ? ended->key : next_key++);
    if (is_new && ended != ended_.end()) ended_.erase(ended);
    return live->second.key;
  }

  /// `next_id` is at most the ID of any stream that is created from now on.
  void end(const void* handle, PendingWork work, std::uint64_t next_id) {
    const std::scoped_lock lock(mutex_);
    const auto live = live_.find(handle);
    if (live == live_.end()) return;
    ended_.push_back({live->second.key, std::move(work), next_id, true});
    live_.erase(live);
  }

 private:
  struct Live {
    StreamId id;
    std::uint64_t key;
  };

  struct Ended {
    std::uint64_t key;
    PendingWork work;
    std::uint64_t next_id;
    bool has_fence;
  };

  /// Above CUDA's stream IDs, and below the keys of all other streams.
  static inline std::atomic<std::uint64_t> next_key{std::uint64_t{1} << 61U};

  /// Nothing for a new stream. If that has an older one's handle, the older one has ended.
  std::optional<std::uint64_t> find(const Epoch& epoch, const void* handle, StreamId id) {
    const std::scoped_lock lock(mutex_);
    const auto found = live_.find(handle);
    if (found == live_.end()) return std::nullopt;
    Live& live = found->second;
    if (!live.id) live.id = id;
    if (!id || id == live.id) return live.key;
    ended_.push_back({live.key, PendingWork(epoch), *id, false});
    live_.erase(found);
    return std::nullopt;
  }

  bool has_too_many_unfenced() {
    const std::scoped_lock lock(mutex_);
    const auto is_unfenced = [](const Ended& each) {
      return !each.has_fence && !each.work.is_finished();
    };
    return std::cmp_greater_equal(std::ranges::count_if(ended_, is_unfenced),
                                  most_unfenced_streams);
  }

  Mutex mutex_;
  std::map<const void*, Live> live_;  // By handle.
  std::list<Ended> ended_;            // The oldest is first.
};

/// The per-thread default streams that a thread has allocated on. They end with it.
struct PerThreadStreams {
  PerThreadStreams() = default;
  PerThreadStreams(const PerThreadStreams&) = delete;
  PerThreadStreams& operator=(const PerThreadStreams&) = delete;

  ~PerThreadStreams() {
    for (const Framework framework : {Framework::pytorch, Framework::cupy}) {
      for (int ordinal = 0; ordinal < max_gpus; ++ordinal) {
        if (gpus_of(framework)[ordinal])
          end_framework_stream(framework, ordinal, CU_STREAM_PER_THREAD);
      }
    }
  }

  std::bitset<max_gpus>& gpus_of(Framework framework) {
    return gpus[static_cast<std::size_t>(framework)];
  }

  std::array<std::bitset<max_gpus>, 2> gpus;
};

thread_local PerThreadStreams per_thread_streams;

/// A handle that tells the threads' default streams apart too.
const void* identity_of(CUstream handle) {
  return handle == CU_STREAM_PER_THREAD ? static_cast<void*>(&per_thread_streams) : handle;
}

}  // namespace

Stream framework_stream(Framework framework, Device device, cudaStream_t handle,
                        StreamLifetime lifetime) {
  const Epoch epoch = Epoch::current(device);
  if (handle == nullptr) handle = CU_STREAM_LEGACY;
  StreamId id;
  if (handle != CU_STREAM_LEGACY && mode_of(epoch, handle) == StreamMode::running) {
    if (handle != CU_STREAM_PER_THREAD) require_servable(epoch, handle);
    id = bare_stream_key(epoch, handle);
  }
  if (handle == CU_STREAM_PER_THREAD) per_thread_streams.gpus_of(framework).set(device.ordinal());
  const FrameworkStream stream{
      .key = StreamKeys::of(framework, device).key_of(epoch, identity_of(handle), id),
      // Only its own thread can name a per-thread stream, and any thread may free.
      .outlives_its_blocks =
          handle == CU_STREAM_LEGACY ||
          (lifetime == StreamLifetime::outlives_its_blocks && handle != CU_STREAM_PER_THREAD)};
  return StreamState::open(device, epoch, handle, false, stream);
}

void end_framework_stream(Framework framework, Device device, cudaStream_t handle) noexcept {
  attempt("pass a stream's blocks on", [&] {
    const std::optional<Epoch> epoch = Epoch::running(device);
    if (!epoch || mode_of(*epoch, handle) != StreamMode::running) return;
    const std::uint64_t next_id = bare_stream_key(*epoch, Stream::create(device));
    StreamKeys::of(framework, device)
        .end(identity_of(handle), PendingWork(*epoch, Fence::behind(*epoch, handle)), next_id);
  });
}

}  // namespace quarry::detail
