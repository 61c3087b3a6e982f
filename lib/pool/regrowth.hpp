#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "platform/driver.hpp"

namespace quarry::detail {

/// What `cudaFreeAsync` has freed goes back at a program's wait, and a loop maps it again in its
/// next round. This gives one size class a step that does so in as few chunks as the driver's pool.
class Regrowth {
 public:
  void note_release(std::size_t bytes) noexcept {
    if (regrown_bytes_ != 0) *this = {};
    released_bytes_ += bytes;
  }

  void note_growth(std::size_t bytes) noexcept { regrown_bytes_ += bytes; }

  /// 0 once the class has its old size. It is half of what went back at most, so a loop that has
  /// come to need less soon has chunks that are small enough to be kept.
  [[nodiscard]] std::size_t step() const noexcept {
    if (regrown_bytes_ >= released_bytes_) return 0;
    return std::bit_floor(std::min(driver_pool_step, released_bytes_ / 2));
  }

 private:
  std::size_t released_bytes_ = 0;
  std::size_t regrown_bytes_ = 0;
};

}  // namespace quarry::detail
