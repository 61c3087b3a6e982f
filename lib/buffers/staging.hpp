#pragma once

#include <quarry/detail/transfer.hpp>
#include <quarry/stream.hpp>

#include "buffers/host_rows.hpp"

namespace quarry::detail {

/// Copies between `host` and `device` through pinned memory, in the order of a stream that is not
/// being captured, and waits for the end. The stream's context must be current.
///
/// Returns false, having done nothing, if the copy is too small to gain, or if staging is off, busy
/// or cannot get its memory.
[[nodiscard]] bool try_staged_copy(const Region& device, const HostRows& host, Direction direction,
                                   const Stream& stream);

}  // namespace quarry::detail
