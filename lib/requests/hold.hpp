#pragma once

#include <atomic>
#include <cstdint>

namespace quarry::detail {

/// Set when held blocks have become free to go. That happens on threads that may not call CUDA, so
/// the next request to any allocator collects them.
inline std::atomic<bool> a_hold_has_ended{false};

/// Something that may use blocks after they are freed: a graph with all its executables, or the
/// other processes that have a block open.
struct Hold {
  void end() noexcept {
    has_ended = true;
    a_hold_has_ended = true;
  }

  std::uint64_t capture_id = 0;
  std::atomic<bool> has_ended{false};
};

}  // namespace quarry::detail
