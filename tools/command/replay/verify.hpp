#pragma once

#include <stdexcept>
#include <vector>

#include <quarry/stream.hpp>

#include "command/common/progress.hpp"
#include "command/replay/target.hpp"
#include "command/trace/trace.hpp"

namespace quarry::tools {

/// An allocator handed out a block that was misaligned, or that something else wrote to.
class VerifyError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Plays the trace once. Each block is filled with a pattern of its own when it is allocated, and
/// compared with it when it is freed. Both are queued on `streams`, which are the target's, and the
/// host waits only at the end: memory that is reused too early shows as damage.
///
/// Throws a `VerifyError` that names the first block that was misaligned or damaged.
void verify(const Trace& trace, Target& target, const std::vector<Stream>& streams,
            const Progress& progress = ignore_progress);

}  // namespace quarry::tools
