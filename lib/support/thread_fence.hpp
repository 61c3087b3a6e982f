#pragma once

namespace quarry::detail {

/// Whether the kernel offers what `fence_all_threads` needs.
[[nodiscard]] bool can_fence_all_threads() noexcept;

/// Has every running thread of the process execute a memory fence, which takes a few microseconds.
/// A hot path can then leave its own fence out. It does nothing if the kernel cannot.
void fence_all_threads() noexcept;

}  // namespace quarry::detail
