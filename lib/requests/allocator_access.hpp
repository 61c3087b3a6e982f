#pragma once

// What the layers above may use of an allocator's insides. Only code that makes, configures or
// wraps allocators needs all of `AllocatorCore`.

#include <memory>

#include <quarry/allocator.hpp>

#include "requests/builtin_allocator.hpp"

namespace quarry::detail {

class BlockTable;
class Hold;
class RequestPath;

/// The epoch that the allocator was made in.
[[nodiscard]] const Epoch& epoch_of(Allocator& allocator) noexcept;

/// For the kinds of request that `Allocator` does not offer.
[[nodiscard]] RequestPath& requests_of(Allocator& allocator) noexcept;

/// The records of its live blocks.
[[nodiscard]] BlockTable& blocks_of(Allocator& allocator) noexcept;

/// A shareable block's chunk, or else as `BuiltinAllocator::chunks_under`.
[[nodiscard]] BlockChunks chunks_under(Allocator& allocator, StrategyBlock bytes);

/// A new hold, for a block that other processes may open.
[[nodiscard]] std::shared_ptr<Hold> make_hold_for_processes(Allocator& allocator);

}  // namespace quarry::detail
