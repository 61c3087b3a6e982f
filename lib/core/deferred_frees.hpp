#pragma once

#include <atomic>
#include <span>

#include "core/debug_options.hpp"
#include "core/graph_blocks.hpp"
#include "core/strategy_calls.hpp"

namespace quarry::detail {

/// Gets a freed block back to its strategy when other streams, or graphs, may still use it.
///
/// The freeing stream is made to wait for the other streams, and the block goes back at once. A
/// block that a graph uses waits in `GraphBlocks` until the graph is destroyed. Thread-safe.
class DeferredFrees {
 public:
  DeferredFrees(StrategyCalls& strategy, GraphBlocks& graph_blocks, const DebugOptions& debug)
      : strategy_(strategy), graph_blocks_(graph_blocks), debug_(debug) {}

  /// Frees a block behind all its users.
  void free(BlockRecord record, StreamRef stream) noexcept;

  /// Frees the blocks whose graphs are destroyed. A block that no fence can cover is freed only if
  /// `may_wait` allows a wait for the whole device.
  void collect(bool may_wait);

  /// If a graph was destroyed since the last call, has every allocator collect without waiting.
  static void collect_everywhere() noexcept;

  /// Call it before using `stream`. See `start_callback_thread` for what a per-thread one needs.
  void prepare_for(StreamRef stream);

 private:
  void free_in_order(DeferredBlock& block, std::span<const Stream> others, StreamRef stream);
  void add_dependency(DeferredBlock& block, StreamRef stream);
  void free_behind_fences(const DeferredBlock& block, StreamRef stream);

  StrategyCalls& strategy_;
  GraphBlocks& graph_blocks_;
  const DebugOptions& debug_;
  std::atomic<bool> callback_thread_started_{false};
};

}  // namespace quarry::detail
