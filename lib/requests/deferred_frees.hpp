#pragma once

#include <atomic>

#include "accounting/live_counter.hpp"
#include "debug/debug_options.hpp"
#include "platform/waiting.hpp"
#include "requests/held_blocks.hpp"
#include "requests/named_blocks.hpp"
#include "requests/strategy_calls.hpp"

namespace quarry::detail {

class GraphSegments;

/// Work that may use a block, besides that on the stream of its free and on those of `use_on`.
struct OtherUse {
  std::shared_ptr<const Fence> fence{};  ///< If set, the work before it.
  StreamState* stream = nullptr;         ///< If set, the work on it. It may have ended.
  bool is_on_any_stream = false;
  /// If set, that is only this stream's work on earlier blocks in its place.
  std::optional<AllocatingStream> origin{};
};

/// Gets a freed block back to its strategy when other streams, graphs or processes may still use
/// it. Thread-safe.
///
/// A block that only other streams may use is *recorded*: it waits for their fences here, so that
/// no stream has to. Any other waits in `HeldBlocks`, as does one that is freed in a host function.
class DeferredFrees {
 public:
  DeferredFrees(StrategyCalls& strategy, LiveCounter& live, HeldBlocks& held_blocks,
                NamedBlocks& named_blocks, const DebugOptions& debug)
      : strategy_(strategy),
        live_(live),
        held_blocks_(held_blocks),
        named_blocks_(named_blocks),
        debug_(debug) {}

  /// Frees a block behind all its users.
  ///
  /// A budget's block counts as live while it is in `HeldBlocks`, so this class takes it off the
  /// count. The caller takes off any other.
  void free(BlockRecord record, StreamRef stream, const OtherUse& other) noexcept;

  /// What a block adds to the live bytes. A graph holds all of a temporary that it has reused for a
  /// smaller request, so a budget counts all of it. Of a graph pool, it counts the segments
  /// instead, and of a shareable block the whole chunk.
  [[nodiscard]] std::size_t counted_bytes(const BlockRecord& record) const noexcept {
    if (record.chunk_bytes != 0 && strategy_.is_budget()) return record.chunk_bytes;
    if (record.capture == nullptr || !strategy_.is_budget()) return record.bytes;
    return record.segment != nullptr ? 0 : record.underlying.bytes;
  }

  /// Whether a block's free may unmap it. No stream can order that, so the block must be idle
  /// first.
  [[nodiscard]] bool unmaps(const BlockRecord& record) const noexcept {
    return record.is_driver_block || (record.chunk_bytes != 0 && !strategy_.is_budget());
  }

  /// A temporary that was freed on `stream` in this capture, if one has room for the block.
  [[nodiscard]] std::optional<StrategyBlock> reuse_temporary(Hold& capture, StreamRef stream,
                                                             std::size_t bytes,
                                                             std::size_t alignment);

  /// Takes back such a temporary, or a part of a segment, if its request has failed.
  void return_temporary(const BlockRecord& record) noexcept;

  /// Makes a new block of the strategy's a segment of `pool`. A budget must have counted it.
  [[nodiscard]] std::shared_ptr<GraphSegment> hold_segment(StrategyBlock memory,
                                                           std::shared_ptr<GraphSegments> pool);

  /// When to wait for the whole device, which the blocks need that no fence can cover.
  enum class Waits : std::uint8_t { never, if_they_pile_up, always };

  /// Frees the blocks whose holds have ended, and returns whether there were any.
  bool collect(Waits when);

  /// Frees the blocks whose users are known to have finished. Returns whether others are left that
  /// wait only for work.
  bool collect_finished();

  /// If a hold has ended since the last call, has every allocator collect without waiting.
  static void collect_everywhere() noexcept;

  /// Whether `collect_recorded` has anything to look at. It takes no lock.
  [[nodiscard]] bool has_recorded() const noexcept {
    return has_recorded_.load(std::memory_order_relaxed);
  }

  /// Frees the recorded blocks that their streams are done with.
  void collect_recorded() noexcept;

  /// The same for all of them, after a wait for those streams. Returns whether there were any.
  bool flush_recorded() noexcept;

  /// Call it before using `stream`. See `start_callback_thread` for what a per-thread one needs.
  void prepare_for(StreamRef stream);

 private:
  struct RecordedBlock {
    StrategyBlock underlying;
    std::optional<Stream> framework_stream;  ///< The one that it goes back to, if any.
    /// Set for a graph pool's block, which goes back to its segment if that still exists.
    std::optional<std::weak_ptr<GraphSegment>> segment{};
    std::uint64_t captures_before = 0;  ///< As in `DeferredBlock`.
  };

  void free_in_order(DeferredBlock& block, StreamRef stream);
  void free_later(DeferredBlock& block, StreamRef stream);
  void free_pooled_temporary(const BlockRecord& record, StreamRef stream);
  void hold(DeferredBlock& block, const StreamState* reusable_on);
  void add_dependency(DeferredBlock& block, StreamRef stream);
  void add_capture(DeferredBlock& block, const Epoch& epoch, StreamRef stream);
  void free_behind_fences(DeferredBlock& block, std::optional<StreamRef> running);
  void add_recorded(const RecordedBlock& block, const Fences& fences);
  void uncount(const BlockRecord& record) noexcept;
  void give_back(const BlockRecord& record, StreamRef stream) noexcept;
  void give_back_recorded(const RecordedBlock& block) noexcept;
  void give_back_after_reset(const BlockRecord& record) noexcept;

  StrategyCalls& strategy_;
  LiveCounter& live_;
  HeldBlocks& held_blocks_;
  NamedBlocks& named_blocks_;
  const DebugOptions& debug_;
  std::atomic<bool> has_recorded_{false};
  Mutex recorded_mutex_;
  Waiting<RecordedBlock> recorded_;
  std::atomic<bool> callback_thread_started_{false};
};

}  // namespace quarry::detail
