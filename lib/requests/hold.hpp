#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "platform/stream_state.hpp"
#include "requests/block_table.hpp"

namespace quarry::detail {

struct HeldLists;
struct PooledCapture;

/// Set when held blocks have become free to go. That happens on threads that may not call CUDA, so
/// the next request to any allocator collects them.
inline std::atomic<bool> a_hold_has_ended{false};

/// How many captures have joined a graph pool. It tells which of them began after a free.
inline std::atomic<std::uint64_t> pooled_captures{0};

/// A block that its user has freed, and all that must finish before it returns to its strategy.
struct DeferredBlock {
  BlockRecord record;
  std::vector<std::shared_ptr<Hold>> holds{};
  Fences fences{};
  std::vector<std::shared_ptr<StreamState>> unfenced_streams{};  ///< No fence could be had yet.
  bool needs_device_wait = false;            ///< Some stream can never be fenced.
  std::optional<Stream> framework_stream{};  ///< The one that it was freed on, and goes back to.
  std::uint64_t captures_before = pooled_captures;
};

/// Something that may use one allocator's blocks after they are freed. It keeps those blocks, so
/// that its end has no other block to look at. `HeldBlocks` makes it, and fills it.
class Hold {
 public:
  enum class Kind : std::uint8_t {
    graphs,     ///< A graph with its executables, or all the graphs in a segment of their pool.
    processes,  ///< The other processes that have a block open.
  };

  Hold(std::shared_ptr<HeldLists> lists, Kind kind, std::uint64_t capture_id) noexcept
      : kind(kind), capture_id(capture_id), lists_(std::move(lists)) {}

  /// Call it once, on any thread: it makes no CUDA call. A hold that was made for one block may
  /// name `last_users`, which that block then waits for.
  void end(Fences last_users = {}) noexcept;

  [[nodiscard]] bool has_ended() const noexcept { return has_ended_; }

  const Kind kind;
  const std::uint64_t capture_id;  ///< Zero unless it is one graph's.

 private:
  friend class HeldBlocks;
  using Blocks = std::list<DeferredBlock>;

  std::shared_ptr<HeldLists> lists_;  // Their mutex guards the rest. Null after the end.
  std::atomic<bool> has_ended_{false};
  Blocks blocks_;
  // A capture's temporaries that it may have again, by their stream's key and their size.
  std::multimap<std::pair<std::uint64_t, std::size_t>, Blocks::iterator> reusable_;
  std::shared_ptr<PooledCapture> pooled_;
};

}  // namespace quarry::detail
