#pragma once

#include <atomic>
#include <cstddef>

#include <quarry/detail/in_place.hpp>

#include "accounting/label_counter.hpp"
#include "accounting/live_counter.hpp"
#include "platform/other_contexts.hpp"
#include "platform/sight.hpp"
#include "requests/batched_frees.hpp"
#include "requests/deferred_frees.hpp"
#include "requests/recovery.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {

struct CapturePlace;

/// Takes each allocation and free from the user to the strategy.
///
/// A request on a running stream, with nothing to remember about its block, takes the fast path: it
/// is counted and passed on. A label only adds a record to that. All the others take one slow path.
class RequestPath {
 public:
  /// The other parts of the allocator's core that a request passes through.
  struct Parts {
    StrategyCalls& strategy;
    LiveCounter& live;
    LabelCounter& labels;
    BlockTable& blocks;
    HeldBlocks& held_blocks;
    NamedBlocks& named_blocks;
    DeferredFrees& deferred_frees;
    BatchedFrees& batched_frees;
    Recovery& recovery;
    DebugOptions& debug;
  };

  /// Whether a budget has just found the request's stream to be running, on this device.
  enum class Checked : bool { no, yes };

  explicit RequestPath(const Parts& parts) noexcept
      : epoch_(parts.strategy.epoch()), device_(parts.strategy.device()), parts_(parts) {}

  // These take the stream by reference, as GCC copies it in a way that stalls for 4 ns.
  void* allocate(std::size_t bytes, const StreamRef& stream, std::size_t alignment,
                 Checked checked = Checked::no) {
    if (bytes - 1 < largest_request && alignment <= texture_alignment &&
        is_power_of_two(alignment) && allows_fast_path(stream, checked) && fits_budget(bytes) &&
        (!parts_.deferred_frees.has_recorded() || bytes < least_collecting_bytes)) [[likely]] {
      StrategyCalls& strategy = parts_.strategy;
      void* pointer = alignment == texture_alignment ? strategy.allocate_for_texture(bytes, stream)
                                                     : strategy.allocate(bytes, stream);
      if (may_have_label() && pointer != nullptr) [[unlikely]] {
        return count_with_label({pointer, bytes}, stream);
      }
      if (pointer != nullptr && parts_.live.add(bytes)) [[likely]] {
        if (tracer_ != nullptr) [[unlikely]] {
          tracer_->write("allocate", pointer, bytes, stream);
        }
        return pointer;
      }
      if (pointer != nullptr) strategy.deallocate({pointer, bytes}, stream);
    }
    return allocate_slowly(bytes, stream, alignment, Exportable::no);
  }

  void deallocate(void* pointer, std::size_t bytes, const StreamRef& stream,
                  Checked checked = Checked::no) noexcept {
    if (pointer != nullptr && bytes != 0 && !parts_.blocks.may_have(pointer) &&
        allows_fast_path(stream, checked)) [[likely]] {
      parts_.live.remove(bytes);
      if (tracer_ != nullptr) [[unlikely]] {
        tracer_->write("free", pointer, bytes, stream);
      }
      return parts_.strategy.deallocate({pointer, bytes}, stream);
    }
    deallocate_slowly(pointer, bytes, stream);
  }

  /// Has the free of a block from `cudaStreamPerThread` come behind no stream but its own, as
  /// `cudaFreeAsync` does.
  void forget_thread_of(void* pointer);

  /// Frees a block that only `use` may still touch. It waits for nothing.
  void deallocate_behind(StrategyBlock block, const OtherUse& use) noexcept {
    deallocate_slowly(block.pointer, block.bytes, parts_.strategy.side_stream_or_legacy(), &use);
  }

  /// Like `allocate`, but a framework's request may get one of the `NamedBlocks`.
  [[nodiscard]] void* allocate_raw(std::size_t bytes, const StreamRef& stream,
                                   std::size_t alignment) {
    if (parts_.named_blocks.concern(bytes, stream)) [[unlikely]] {
      return allocate_slowly(bytes, stream, alignment, Exportable::no);
    }
    return allocate(bytes, stream, alignment);
  }

  /// A block with an exportable chunk of its own, whatever the strategy. It is freed as any other.
  [[nodiscard]] void* allocate_shareable(std::size_t bytes, StreamRef stream,
                                         std::size_t alignment) {
    return allocate_slowly(bytes, stream, alignment, Exportable::yes);
  }

  /// One of the allocator's `DriverBlocks`, which is ready on every stream.
  [[nodiscard]] void* allocate_driver_block(std::size_t bytes);

  /// Frees such a block behind the work on a running `stream`. With none, no work may use it.
  void deallocate_driver_block(StrategyBlock block, CUstream stream) noexcept;

  /// A chunk of the pool's for PyTorch's own allocator to cut blocks from. That allocator counts
  /// it, as foreign bytes. No work of this GPU's may use it at its free.
  [[nodiscard]] void* allocate_segment(std::size_t bytes);
  void deallocate_segment(StrategyBlock block) noexcept;

  /// A block that is ready on every stream on return.
  [[nodiscard]] void* allocate_for_every_stream(std::size_t bytes, std::size_t alignment);

  /// Frees such a block behind all the device's work so far.
  void deallocate_from_every_stream(StrategyBlock block, DeviceWait wait) noexcept;

  /// Whether `DeviceWait::later` spares this block's free the wait.
  [[nodiscard]] bool can_hold_back(const void* pointer) const noexcept;

  /// Frees the blocks of `DeviceWait::later`, if they are enough to be worth a wait.
  void flush_full_batch() const noexcept;

  /// When to call `resize` for a block, rather than copy it.
  [[nodiscard]] InPlace when_to_resize(StrategyBlock block) const;

  /// Gives a block `bytes`, on a running stream, and returns its address from now on. That stream
  /// waits for those named to `use_on`. Throws `OutOfMemory`.
  [[nodiscard]] void* resize(StrategyBlock block, std::size_t bytes, const Stream& stream);

  /// The bytes that can still be allocated, over those that are live.
  [[nodiscard]] double room_over_live() const;

  void use_on(void* pointer, const Stream& stream);

  /// Puts a refused request into the trace, if there is one.
  void trace_refusal(std::size_t bytes, StreamRef stream, const LabelText& label) const noexcept;

  /// Throws unless the allocator is alive, and `stream`, if it is a `Stream`, is of its device.
  void require_stream_of_device(StreamRef stream) const;

  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }

  /// Whether its blocks keep their contents when the device is reset.
  [[nodiscard]] bool survives_reset() const noexcept;

  /// Whether its epoch is alive for certain, and no capture is open. It makes no driver call.
  [[nodiscard]] bool is_calm() const noexcept {
    return Sight::is_calm_since(alive_at_.load(std::memory_order_relaxed));
  }

  /// The allocator under any budgets.
  [[nodiscard]] AllocatorCore& root() const noexcept;

  /// Sends the next request down the slow path, which looks at the options again.
  void close_fast_path() noexcept {
    fast_path_open_ = false;
    tracer_ = parts_.debug.tracer ? &*parts_.debug.tracer : nullptr;
  }

 private:
  /// A request of this size first looks whether recorded blocks have finished, which may save the
  /// strategy from growing. Smaller ones leave that to the next free of such a block.
  static constexpr std::size_t least_collecting_bytes = mib;

  /// Costs two driver calls, 32 ns, unless Quarry sees that no capture or reset has begun. A bare
  /// stream always costs them, and a third, since it may be another context's.
  [[nodiscard]] bool allows_fast_path(const StreamRef& stream, Checked checked) const noexcept {
    if (!fast_path_open_.load(std::memory_order_relaxed)) [[unlikely]] {
      return false;
    }
    if (checked == Checked::yes) return true;
    const StreamState* state = StreamAccess::state(stream);
    if (state == nullptr || !state->is_ordinary_in(epoch_)) [[unlikely]] {
      return unusual_stream_allows_fast_path(stream);
    }
    return !a_hold_has_ended.load(std::memory_order_relaxed) && (is_calm() || is_running(stream));
  }

  [[nodiscard]] bool is_running(CUstream stream) const noexcept {
    CUstreamCaptureStatus status{};
    return epoch_.alive() && driver.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_NONE;
  }

  /// Keeps a request that a budget will refuse from costing its parent anything.
  [[nodiscard]] bool fits_budget(std::size_t bytes) const noexcept {
    if (parts_.strategy.is_budget()) [[unlikely]] {
      return parts_.live.has_room_for(bytes);
    }
    return true;
  }

  [[nodiscard]] bool unusual_stream_allows_fast_path(const StreamRef& stream) const noexcept;
  void* allocate_slowly(std::size_t bytes, StreamRef stream, std::size_t alignment,
                        Exportable exportable);
  [[nodiscard]] std::size_t chunk_size(std::size_t bytes) const;
  [[nodiscard]] bool has_at_most_a_label(const void* pointer) const noexcept;
  void forget_label(const void* pointer) noexcept;
  void prepare(StreamRef stream);
  bool place_in_graph_pool(BlockRecord& record, StreamRef stream);
  [[nodiscard]] std::shared_ptr<PooledCapture> pooled(std::uint64_t capture_id) const noexcept;
  void grow_graph_pool(BlockRecord& record, const std::shared_ptr<GraphSegments>& pool,
                       const CapturePlace& request);
  void ask_strategy(BlockRecord& record, std::size_t alignment, StreamRef stream);
  void obtain_block(BlockRecord& record, std::size_t alignment, StreamRef stream,
                    bool must_be_idle);
  void* count_with_label(StrategyBlock block, StreamRef stream);
  void count(const BlockRecord& record, StreamRef stream);
  [[noreturn]] void refuse(const BlockRecord& record, StreamRef stream,
                           const std::string& cause) const;
  void deallocate_slowly(void* pointer, std::size_t bytes, StreamRef stream,
                         const OtherUse* other = nullptr) noexcept;
  void uncount_and_free(BlockRecord& record, StreamRef stream, const OtherUse* other) noexcept;

  std::atomic<bool> fast_path_open_{false};
  // The `Sight::mark` when the epoch was last seen alive. The driver calls also find a host
  // function, so only the pool, which looks for that itself, has one.
  std::atomic<std::uint64_t> alive_at_{Sight::no_mark};
  Tracer* tracer_ = nullptr;
  // The strategy's, kept here to save the fast path a load.
  const Epoch epoch_;
  const Device device_;
  const Parts parts_;
};

}  // namespace quarry::detail
