#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "requests/capture_order.hpp"
#include "requests/hold.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

class GraphSegments;

/// The record of the block that this thread's request is to replace, if any.
inline thread_local const BlockRecord* replaced_block = nullptr;

/// A capture that is in a graph pool.
struct PooledCapture {
  explicit PooledCapture(std::shared_ptr<GraphSegments> pool) noexcept : pool(std::move(pool)) {}

  const std::shared_ptr<GraphSegments> pool;
  const std::uint64_t number = ++pooled_captures;
  CaptureOrder order;
};

/// Where in a capture a block is allocated or freed.
struct CapturePlace {
  std::uint64_t capture = 0;     ///< Its `PooledCapture::number`. Zero is no capture.
  std::uint64_t stream_key = 0;  ///< Zero for a bare stream, or for several streams.
  GraphPoint point{};
};

/// Says which captures may have a free range: those that joined the pool after its free, and the
/// one whose temporary it was, behind that free.
struct LastUse {
  std::uint64_t captures_before = pooled_captures;
  std::shared_ptr<const CapturePlace> freed_at{};  ///< Null unless it was a temporary.

  [[nodiscard]] bool allows(const CapturePlace& request) const noexcept;
};

/// A block of the strategy's, from which a graph pool cuts its graphs' blocks.
///
/// Each graph that uses it, and each of those blocks, has a reference. The strategy's block waits
/// in `HeldBlocks` from the start, under a hold that ends with the last reference.
class GraphSegment : public std::enable_shared_from_this<GraphSegment> {
 public:
  GraphSegment(std::shared_ptr<GraphSegments> pool, const Allocator& allocator, std::size_t bytes,
               std::shared_ptr<Hold> hold) noexcept;

  /// It makes no CUDA call, since a graph's reference is dropped on one of CUDA's threads.
  ~GraphSegment();

  GraphSegment(const GraphSegment&) = delete;
  GraphSegment& operator=(const GraphSegment&) = delete;

  /// Gives a reference to the graph that `stream` is being captured into.
  void keep_for(const Hold& capture, CUstream stream);

  /// Takes back a block that only the pool's graphs may still use.
  void put(StrategyBlock block, const LastUse& last_use) noexcept;

  /// Keeps the segment from its strategy until `users` have passed, even if its references go.
  void outlast(const Fences& users);

 private:
  friend class GraphSegments;

  struct FreeRange {
    std::size_t bytes = 0;
    LastUse last_use;
  };

  void add_gap(std::byte* start, std::size_t bytes);
  void remove_gap(std::byte* start) noexcept;
  [[nodiscard]] std::byte* find_room(std::byte* gap, std::size_t bytes, const CapturePlace& request,
                                     std::size_t& steps) const noexcept;
  StrategyBlock cut(std::byte* gap, StrategyBlock block) noexcept;

  const std::shared_ptr<GraphSegments> pool_;
  const Allocator* const allocator_;
  const std::size_t bytes_;
  const std::shared_ptr<Hold> hold_;
  std::atomic<std::uint64_t> latest_capture_id_{0};
  Mutex users_mutex_;
  Fences last_users_;
  // Guarded by the pool's mutex.
  std::map<std::byte*, FreeRange> free_;
  std::map<std::byte*, std::size_t> gaps_;  // A gap is all the free ranges that lie end to end.
  std::uint64_t made_for_ = 0;              // The capture, if it was made for just one block.
};

/// Places the blocks of a `GraphPool`'s graphs in its segments. Thread-safe.
///
/// Each budget of the pool's allocator has segments of its own, so that it can count them.
class GraphSegments {
 public:
  /// Which segments a block may be cut from.
  enum class Fit : std::uint8_t {
    close,  ///< Not those where it would likely cost a larger block its room.
    any,
  };

  explicit GraphSegments(std::size_t expected_bytes) noexcept : expected_bytes_(expected_bytes) {}

  /// Sets `record`'s segment and its underlying block, whose size it already has. False if no
  /// segment of `allocator` has room.
  [[nodiscard]] bool place(BlockRecord& record, const Allocator& allocator,
                           const CapturePlace& request, Fit fit) noexcept;

  /// The size to try first for a new segment, if no segment has room for `bytes`.
  [[nodiscard]] std::size_t next_segment_size(std::size_t bytes) const noexcept;

  /// Places `record` at the `start` of a new segment, and keeps the rest for later requests.
  void place_in_new(BlockRecord& record, std::shared_ptr<GraphSegment> segment, void* start,
                    const CapturePlace& request) noexcept;

 private:
  friend class GraphSegment;

  const std::size_t expected_bytes_;
  std::atomic<std::size_t> large_segments_{0};
  // CUDA's thread takes it when a segment ends, so no CUDA call may be made under it.
  Mutex mutex_;
  // By their allocator, their size and their start.
  std::map<std::tuple<const Allocator*, std::size_t, std::byte*>, GraphSegment*> gaps_;
};

}  // namespace quarry::detail
