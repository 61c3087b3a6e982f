// Which requests of PyTorch or CuPy count as being on the same stream.
//
// Their own pools go by the handle. So a new stream that gets a destroyed one's handle takes over
// its freed blocks, and a program with a stream for each batch stays level. Here it does so too,
// but only once the old stream's work has finished.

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
#include "support/lazy.hpp"
#include "support/log.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {
namespace {

/// When this many ended streams have memory that only a wait for the device would pass on, a new
/// stream makes that wait. Otherwise their memory would pile up until the device is full.
constexpr std::ptrdiff_t most_stranded_streams = 8;

/// Empty for the legacy stream, and in a capture, which asking for it would ruin.
using StreamId = std::optional<std::uint64_t>;

/// Gives the keys of one framework's streams on one GPU. Thread-safe.
class StreamKeys {
 public:
  static StreamKeys& of(Framework framework, Device device) {
    static constinit Lazy<std::array<std::array<StreamKeys, max_gpus>, 2>> all;
    return all.get().at(static_cast<std::size_t>(framework)).at(device.ordinal());
  }

  std::uint64_t key_of(const Epoch& epoch, const void* handle, StreamId id) {
    if (const std::optional<std::uint64_t> key = find(epoch, handle, id)) return *key;
    if (id && is_worth_a_wait(handle)) wait_for_device(epoch);
    const std::scoped_lock lock(mutex_);
    const auto ended = std::ranges::find_if(
        ended_, [&](const Ended& each) { return id && each.is_ready_for(handle); });
    const auto [live, is_new] =
        live_.try_emplace(handle, id, ended != ended_.end() ? ended->key : next_key++);
    if (is_new && ended != ended_.end()) ended_.erase(ended);
    return live->second.key;
  }

  void end(const Epoch& epoch, const void* handle, std::shared_ptr<const Fence> fence,
           bool may_have_live_blocks) {
    const std::scoped_lock lock(mutex_);
    const auto live = live_.find(handle);
    if (live == live_.end()) return;
    ended_.push_back({handle, live->second.key, PendingWork(epoch, std::move(fence)),
                      PendingWork(epoch), may_have_live_blocks});
    live_.erase(live);
  }

 private:
  struct Live {
    StreamId id;
    std::uint64_t key;
  };

  struct Ended {
    /// A stream with another handle never gets the blocks natively. So it must come behind all the
    /// device's work at each of their frees, which cannot be known while some may still be live.
    [[nodiscard]] bool can_pass_to(const void* heir) const noexcept {
      return heir == handle || !may_have_live_blocks;
    }

    [[nodiscard]] bool is_ready_for(const void* heir) const {
      return can_pass_to(heir) && (heir == handle ? own_work : all_work).is_finished();
    }

    const void* handle;
    std::uint64_t key;
    PendingWork own_work;
    PendingWork all_work;
    bool may_have_live_blocks;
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
    ended_.push_back({handle, live.key, PendingWork(epoch), PendingWork(epoch), true});
    live_.erase(found);
    return std::nullopt;
  }

  bool is_worth_a_wait(const void* heir) {
    const std::scoped_lock lock(mutex_);
    const auto can_pass = [&](const Ended& each) { return each.can_pass_to(heir); };
    const auto is_ready = [&](const Ended& each) { return each.is_ready_for(heir); };
    return std::ranges::count_if(ended_, can_pass) >= most_stranded_streams &&
           std::ranges::none_of(ended_, is_ready);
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
          (lifetime == StreamLifetime::outlives_its_blocks && handle != CU_STREAM_PER_THREAD),
      .sends_blocks = framework == Framework::pytorch};
  return StreamState::open(device, epoch, handle, false, stream);
}

void end_framework_stream(Framework framework, Device device, cudaStream_t handle) noexcept {
  attempt("pass a stream's blocks on", [&] {
    const std::optional<Epoch> epoch = Epoch::running(device);
    if (!epoch || mode_of(*epoch, handle) != StreamMode::running) return;
    // A thread's arrays may outlive it.
    StreamKeys::of(framework, device)
        .end(*epoch, identity_of(handle), Fence::behind(*epoch, handle),
             handle == CU_STREAM_PER_THREAD);
  });
}

}  // namespace quarry::detail
