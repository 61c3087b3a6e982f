#pragma once

#include <atomic>
#include <list>
#include <map>

#include "requests/held_blocks.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Freed blocks that wait for the fences of the streams named to `use_on` or `record_stream`, so
/// that no stream has to. Thread-safe.
class RecordedBlocks {
 public:
  /// It takes no lock.
  [[nodiscard]] bool empty() const noexcept { return is_empty_.load(std::memory_order_relaxed); }

  /// Moves `block` in, unless it throws. It must have a fence.
  void add(DeferredBlock& block);

  /// Removes blocks whose fences have passed. It looks at one busy block for each recorded stream.
  [[nodiscard]] std::list<DeferredBlock> take_finished() noexcept;

  /// Removes all the blocks. They are idle once their fences have passed.
  [[nodiscard]] std::list<DeferredBlock> take_all() noexcept;

 private:
  std::atomic<bool> is_empty_{true};
  Mutex mutex_;
  // A block is queued under the stream of its last fence. When that has passed, it is dropped, and
  // the block moves on. So a busy stream delays only the blocks that were recorded on it.
  std::map<CUstream, std::list<DeferredBlock>> queues_;
};

}  // namespace quarry::detail
