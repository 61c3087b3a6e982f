#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "requests/hold.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// A stream of a capture. Its branches may run at the same time, so they share no temporary.
struct Branch {
  std::uint64_t capture_id = 0;  ///< Zero is no capture.
  std::uint64_t stream_key = 0;  ///< Zero is no stream that a later request can be known to be on.

  friend bool operator==(const Branch&, const Branch&) noexcept = default;
};

/// A block of the strategy's, from which a graph pool cuts its graphs' blocks.
///
/// Each graph that uses it, and each of those blocks, has a reference. The strategy's block waits
/// in `HeldBlocks` from the start, under a hold that ends with the last reference.
class GraphSegment : public std::enable_shared_from_this<GraphSegment> {
 public:
  GraphSegment(std::shared_ptr<GraphSegments> pool, std::size_t bytes,
               std::shared_ptr<Hold> hold) noexcept
      : pool_(std::move(pool)), bytes_(bytes), hold_(std::move(hold)) {}

  /// It makes no CUDA call, since a graph's reference is dropped on one of CUDA's threads.
  ~GraphSegment() { hold_->end(std::move(last_users_)); }

  GraphSegment(const GraphSegment&) = delete;
  GraphSegment& operator=(const GraphSegment&) = delete;

  /// Gives a reference to the graph that `stream` is being captured into.
  void keep_for(const Hold& capture, CUstream stream);

  /// Takes back a block that was freed on `branch`, in the capture that allocated it. Other graphs
  /// may have it at once, and so may that branch.
  void put_temporary(StrategyBlock block, Branch branch) noexcept;

  /// Takes back a block whose own graph is gone. No graph gets it until `users` have passed.
  void put_output(StrategyBlock block, const Fences& users);

 private:
  friend class GraphSegments;

  struct FreeRange {
    std::size_t bytes = 0;
    Branch freed_on{};
    bool awaits_last_users = false;
  };

  /// Free ranges that lie end to end.
  struct Run {
    std::byte* start = nullptr;
    std::size_t bytes = 0;
  };

  void put(std::byte* start, FreeRange range) noexcept;
  void forget_finished_users();
  void lift_restrictions(std::uint64_t capture_id);
  [[nodiscard]] std::optional<Run> shortest_run(std::size_t bytes, Branch branch) const noexcept;
  StrategyBlock cut(Run run, std::size_t bytes) noexcept;

  const std::shared_ptr<GraphSegments> pool_;
  const std::size_t bytes_;
  const std::shared_ptr<Hold> hold_;
  std::atomic<std::uint64_t> latest_capture_id_{0};
  // Guarded by the pool's mutex.
  std::map<std::byte*, FreeRange> free_;
  Fences last_users_;  // Of the outputs that came back.
  std::uint64_t first_capture_id_ = 0;
  bool is_listed_ = false;
};

/// Places the blocks of a `GraphPool`'s graphs in its segments. Thread-safe.
///
/// It serves one capture at a time, the latest. So a free range need only remember the branch that
/// last freed it: to every other capture it is as good as new.
class GraphSegments {
 public:
  explicit GraphSegments(std::size_t expected_bytes) noexcept : expected_bytes_(expected_bytes) {}

  /// Serves this capture from now on, and never again the one before.
  void serve(std::uint64_t capture_id) noexcept { capture_id_ = capture_id; }

  [[nodiscard]] bool serves(const Hold& capture) const noexcept {
    return capture_id_ == capture.capture_id;
  }

  /// Sets `record`'s segment and its underlying block, whose size it already has. False if no
  /// segment has room, or the branch's capture is no longer served.
  [[nodiscard]] bool place(BlockRecord& record, Branch branch);

  /// The size to try first for a new segment, if no segment has room for `bytes`.
  [[nodiscard]] std::size_t next_segment_size(std::size_t bytes);

  /// Places `record` at the `start` of a new segment, and keeps the rest for later requests.
  void place_in_new(BlockRecord& record, std::shared_ptr<GraphSegment> segment,
                    void* start) noexcept;

 private:
  friend class GraphSegment;

  template <class Visit>
  void for_each_candidate(std::size_t bytes, const Visit& visit);

  const std::size_t expected_bytes_;
  std::atomic<std::uint64_t> capture_id_{0};
  Mutex mutex_;
  // Only those with a free range, so that segments full of outputs cost a request no time.
  std::list<std::weak_ptr<GraphSegment>> segments_;
  std::size_t small_bytes_ = 0;  // Of all the small segments so far.
};

}  // namespace quarry::detail
