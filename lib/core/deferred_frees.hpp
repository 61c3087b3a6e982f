#pragma once

#include <atomic>

#include "core/debug_options.hpp"
#include "core/held_blocks.hpp"
#include "core/strategy_calls.hpp"

namespace quarry::detail {

/// Gets a freed block back to its strategy when other streams, graphs or processes may still use
/// it.
///
/// The freeing stream is made to wait for the other streams, and the block goes back at once. Any
/// other block waits in `HeldBlocks`, as does one that is freed inside a host function.
/// Thread-safe.
class DeferredFrees {
 public:
  DeferredFrees(StrategyCalls& strategy, HeldBlocks& held_blocks, const DebugOptions& debug)
      : strategy_(strategy), held_blocks_(held_blocks), debug_(debug) {}

  /// Frees a block behind all its users. `on_every_stream` says that those may be on any stream;
  /// outside a host function, the caller has then waited for them.
  void free(BlockRecord record, StreamRef stream, bool on_every_stream) noexcept;

  /// Frees the blocks whose holds have ended. Those that no fence can cover need a wait for the
  /// whole device, which is made if `may_wait`, or if there are as many as fill a batch.
  void collect(bool may_wait);

  /// If a hold has ended since the last call, has every allocator collect without waiting.
  static void collect_everywhere() noexcept;

  /// Call it before using `stream`. See `start_callback_thread` for what a per-thread one needs.
  void prepare_for(StreamRef stream);

 private:
  void free_in_order(DeferredBlock& block, StreamRef stream);
  void free_later(DeferredBlock& block, StreamRef stream);
  void hold(DeferredBlock& block, const StreamState* reusable_on);
  void add_dependency(DeferredBlock& block, StreamRef stream);
  void free_behind_fences(const DeferredBlock& block, StreamRef stream);

  StrategyCalls& strategy_;
  HeldBlocks& held_blocks_;
  const DebugOptions& debug_;
  std::atomic<bool> callback_thread_started_{false};
};

}  // namespace quarry::detail
