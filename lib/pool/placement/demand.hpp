#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "pool/placement/policy.hpp"

namespace quarry::detail {

/// Keeps track of what a program has asked of the pool lately, and forgets the rest. Its clock is
/// the number of allocations, so a program gets the same layout each time it runs.
class Demand {
 public:
  [[nodiscard]] const Recent& recent() const noexcept { return recent_; }

  void note_allocations(std::size_t count) noexcept {
    for (std::size_t index = 0; index < effort_count; ++index) {
      const auto span = static_cast<double>(policy.paces[index].allocations);
      recent_.efforts[index] *= span / (span + static_cast<double>(count));
    }
    window_allocations_ += count;
    if (window_allocations_ < policy.window) return;
    window_allocations_ = 0;
    recent_.peak_bytes = std::exchange(window_peak_, 0);
  }

  void note_live(std::size_t bytes) noexcept {
    window_peak_ = std::max(window_peak_, bytes);
    recent_.peak_bytes = std::max(recent_.peak_bytes, bytes);
  }

  void note_effort(Effort effort, double amount) noexcept {
    recent_.efforts[static_cast<std::size_t>(effort)] += amount;
  }

  /// `total` is the number of chunks that the pool has ever remapped.
  void note_remapped(std::uint64_t total) noexcept {
    note_effort(Effort::remapping, static_cast<double>(total - std::exchange(remapped_, total)));
  }

  void restart() noexcept {
    recent_ = {};
    window_peak_ = 0;
  }

 private:
  Recent recent_;
  std::size_t window_peak_ = 0;
  std::size_t window_allocations_ = 0;
  std::uint64_t remapped_ = 0;
};

}  // namespace quarry::detail
