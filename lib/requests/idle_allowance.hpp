#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>

#include "platform/epoch.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {

/// How much Quarry may keep of what a program frees with `cudaFree`, and again with
/// `cudaFreeAsync`. Natively that memory is free for other processes, so it depends on whether the
/// GPU has any. Thread-safe.
class IdleAllowance {
 public:
  /// Beside other processes. To them, it is as if this one's context were a little larger.
  static constexpr std::size_t small_bytes = 32 * mib;

  /// With no other process, it is this part of the device.
  static constexpr std::size_t device_parts = 16;

  [[nodiscard]] static IdleAllowance& of(int ordinal) noexcept;

  /// Says that the program would have a use for keeping `idle_bytes`.
  void note_need(std::size_t idle_bytes) noexcept {
    if (idle_bytes <= small_bytes) return;
    std::atomic<bool>& record = is_large ? is_wanted : was_too_small;
    if (!record.load(std::memory_order_relaxed)) record = true;
  }

  /// How much may be kept now of `bytes`, which the large allowance would cover.
  [[nodiscard]] std::size_t part_of(std::size_t bytes) const noexcept {
    return is_large ? bytes : std::min(bytes, small_bytes);
  }

  /// Set only while the GPU is known to have no other process.
  std::atomic<bool> is_large{false};

  // For the thread that finds that out. It clears them.
  std::atomic<bool> is_wanted{false};
  std::atomic<bool> was_too_small{false};
};

inline IdleAllowance& IdleAllowance::of(int ordinal) noexcept {
  static constinit std::array<IdleAllowance, max_gpus> allowances;
  return allowances[static_cast<std::size_t>(ordinal)];
}

}  // namespace quarry::detail
