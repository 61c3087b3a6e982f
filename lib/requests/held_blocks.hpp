#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include <quarry/allocator.hpp>

#include "platform/stream_state.hpp"
#include "requests/block_table.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// A block that its user has freed, and all that must finish before it returns to its strategy.
struct DeferredBlock {
  BlockRecord record;
  std::vector<std::shared_ptr<const Hold>> holds{};
  std::vector<std::shared_ptr<const Fence>> fences{};
  std::vector<std::shared_ptr<StreamState>> unfenced_streams{};  ///< No fence could be had yet.
  bool needs_device_wait = false;            ///< Some stream can never be fenced.
  std::optional<Stream> framework_stream{};  ///< The one that it was freed on, and goes back to.
};

/// An allocator's freed blocks that cannot go back to their strategy yet. While there are any, it
/// keeps the allocator alive. Thread-safe.
class HeldBlocks {
 public:
  explicit HeldBlocks(Allocator& allocator) noexcept : allocator_(allocator) {}

  /// The capture under way on `stream`.
  [[nodiscard]] std::shared_ptr<const Hold> capture_on(CUstream stream);

  /// Moves `block` in, unless it throws. If `reusable_on` is not null, later requests of the same
  /// capture on that stream may have the block again.
  void add(DeferredBlock& block, const StreamState* reusable_on);

  /// Takes back a reusable temporary, of `bytes` or up to twice that.
  [[nodiscard]] std::optional<BlockRecord> reuse(const Hold& capture, const StreamState& stream,
                                                 std::size_t bytes);

  /// Removes the blocks whose holds have all ended.
  [[nodiscard]] std::list<DeferredBlock> take_ended();

  /// Takes back the blocks from `take_ended` that could not be freed yet. If it then holds none, it
  /// returns the reference that kept the allocator alive.
  [[nodiscard]] std::shared_ptr<Allocator> put_back(std::list<DeferredBlock>& blocks) noexcept;

  /// The total size of the blocks that graphs hold, or else of those that other processes do.
  [[nodiscard]] std::size_t bytes(bool of_graphs) const;

 private:
  using ReuseKey = std::tuple<std::uint64_t, std::uint64_t, std::size_t>;  // Hold, stream, size.

  Allocator& allocator_;
  mutable Mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<const Hold>> captures_;
  std::list<DeferredBlock> blocks_;
  std::multimap<ReuseKey, std::list<DeferredBlock>::iterator> reusable_;
  std::shared_ptr<Allocator> owner_;  // Set while there are blocks.
};

}  // namespace quarry::detail
