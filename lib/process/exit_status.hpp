#pragma once

namespace quarry::detail {

/// Turns this process's exit status from 0 into 1, as `check` has found a mistake. Any other status
/// stays, and so does a forked child's. It may be called while the process exits.
void fail_at_exit() noexcept;

}  // namespace quarry::detail
