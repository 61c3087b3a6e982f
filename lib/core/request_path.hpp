#pragma once

#include <atomic>
#include <cstddef>

#include "core/deferred_frees.hpp"
#include "core/live_counter.hpp"
#include "core/recovery.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {

/// Takes each allocation and free from the user to the strategy.
///
/// A request on a running stream, with nothing to remember about its block, takes the fast path: it
/// is counted and passed on. All the others take one slow path.
class RequestPath {
 public:
  /// The other parts of the allocator's core that a request passes through.
  struct Parts {
    StrategyCalls& strategy;
    LiveCounter& live;
    BlockTable& blocks;
    GraphBlocks& graph_blocks;
    DeferredFrees& deferred_frees;
    Recovery& recovery;
    DebugOptions& debug;
  };

  explicit RequestPath(const Parts& parts) noexcept : parts_(parts) {}

  // These take the stream by reference, as GCC copies it in a way that stalls for 4 ns.
  void* allocate(std::size_t bytes, const StreamRef& stream, std::size_t alignment) {
    if (bytes - 1 < largest_request && alignment <= default_alignment &&
        is_power_of_two(alignment) && current_label == nullptr && allows_fast_path(stream))
        [[likely]] {
      if (void* pointer = parts_.strategy.allocate(bytes, stream)) [[likely]] {
        parts_.live.add(bytes);
        return pointer;
      }
    }
    return allocate_slowly(bytes, stream, alignment);
  }

  void deallocate(void* pointer, std::size_t bytes, const StreamRef& stream) noexcept {
    if (pointer != nullptr && bytes != 0 && !parts_.blocks.may_have(pointer) &&
        allows_fast_path(stream)) [[likely]] {
      parts_.live.remove(bytes);
      return parts_.strategy.deallocate({pointer, bytes}, stream);
    }
    deallocate_slowly(pointer, bytes, stream);
  }

  void use_on(void* pointer, const Stream& stream);

  /// Sends the next request down the slow path, which looks at the options again.
  void close_fast_path() noexcept { fast_path_open_ = false; }

 private:
  /// Costs two driver calls, 32 ns: a capture or a reset can begin without Quarry's knowledge.
  [[nodiscard]] bool allows_fast_path(const StreamRef& stream) const noexcept {
    if (!fast_path_open_.load(std::memory_order_relaxed)) return false;
    const StrategyCalls& strategy = parts_.strategy;
    const Epoch& epoch = strategy.epoch();
    const StreamState* state = StreamAccess::state(stream);
    if (state != nullptr && state->device() != strategy.device()) return false;
    if (epoch.is_host()) return true;
    if (a_graph_was_destroyed.load(std::memory_order_relaxed)) return false;
    if (stream.get() == CU_STREAM_LEGACY) {
      return strategy.traits().guards_itself ? !forked.load(std::memory_order_relaxed)
                                             : legacy_stream_is_usable();
    }
    if (state != nullptr ? !state->created_in(epoch) : stream.get() == CU_STREAM_PER_THREAD) {
      return false;
    }
    CUstreamCaptureStatus status{};
    return epoch.alive() && driver.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_NONE;
  }

  [[nodiscard]] bool legacy_stream_is_usable() const noexcept;
  void* allocate_slowly(std::size_t bytes, StreamRef stream, std::size_t alignment);
  void prepare(StreamRef stream);
  void obtain_block(BlockRecord& record, std::size_t alignment, StreamRef stream,
                    bool must_be_idle);
  void deallocate_slowly(void* pointer, std::size_t bytes, StreamRef stream) noexcept;

  const Parts parts_;
  std::atomic<bool> fast_path_open_{false};
};

}  // namespace quarry::detail
