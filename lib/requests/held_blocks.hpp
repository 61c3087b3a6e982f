#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>

#include <quarry/allocator.hpp>

#include "requests/hold.hpp"

namespace quarry::detail {

/// An allocator's freed blocks that cannot go back to their strategy yet. While there are any, it
/// keeps the allocator alive. Thread-safe.
///
/// A block is kept by one of its holds that lasts. When that ends, the block goes to a list of the
/// allocator's, and from there to its next hold or back to the strategy.
class HeldBlocks {
 public:
  explicit HeldBlocks(Allocator& allocator);

  [[nodiscard]] std::shared_ptr<Hold> make_hold(Hold::Kind kind) const;

  /// The capture under way on `stream`.
  [[nodiscard]] std::shared_ptr<Hold> capture_on(CUstream stream);

  /// Puts a capture into a graph pool, unless it is in one. Returns its entry from now on.
  std::shared_ptr<PooledCapture> join(Hold& capture, std::shared_ptr<PooledCapture> entry) noexcept;

  /// Null if the capture with this ID is in no graph pool.
  [[nodiscard]] std::shared_ptr<PooledCapture> pooled(std::uint64_t capture_id) const noexcept;

  /// Moves `block` in, unless it throws. If `reusable_on` is not null, later requests of the same
  /// capture on that stream may have the block again.
  void add(DeferredBlock& block, const StreamState* reusable_on);

  /// Takes back a reusable temporary, with room for `bytes` at `alignment`, or for up to twice
  /// that.
  [[nodiscard]] std::optional<BlockRecord> reuse(Hold& capture, const StreamState& stream,
                                                 std::size_t bytes, std::size_t alignment);

  /// Whether `take_ended` has anything to look at.
  [[nodiscard]] bool has_released_blocks() const noexcept;

  /// Removes the blocks whose holds have all ended.
  [[nodiscard]] std::list<DeferredBlock> take_ended() noexcept;

  /// Takes back the blocks from `take_ended` that could not be freed yet. If it then holds none, it
  /// returns the reference that kept the allocator alive.
  [[nodiscard]] std::shared_ptr<Allocator> put_back(std::list<DeferredBlock>& blocks) noexcept;

  /// The total size of the blocks with a hold of this kind.
  [[nodiscard]] std::size_t bytes(Hold::Kind kind) const noexcept;

 private:
  Allocator& allocator_;
  const std::shared_ptr<HeldLists> lists_;  // A hold may outlive the allocator.
  std::shared_ptr<Allocator> owner_;        // Set while there are blocks. Guarded like the lists.
};

}  // namespace quarry::detail
