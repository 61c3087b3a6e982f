#pragma once

// The two frees of a block from `cudaMallocAsync`. As the driver's, they do not wait for the
// GPU, unless the stream is of a context that Quarry does not serve.

#include <quarry/detail/raw_record.hpp>

#include "served/streams.hpp"

namespace quarry::detail::served {

/// As `cudaFree`, which gives the memory back at once. The program has waited for the block's
/// users.
void free_at_once(const RawRecord& block) noexcept;

/// As `cudaFreeAsync` on a running stream. It also takes a `RawOrigin::plain` block.
void free_in_order(const RawRecord& block, const ServedStream& on);

/// Gives back the blocks from before a reset that have been freed, and whose work has finished.
void collect_survivors() noexcept;

/// The same after a wait for that work. Returns whether there were any.
bool wait_for_survivors();

}  // namespace quarry::detail::served
