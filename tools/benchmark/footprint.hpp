#pragma once

#include <algorithm>
#include <cstddef>

#include <quarry/device.hpp>

#include "command/replay/target.hpp"

namespace quarry::bench {

/// Measures the memory that an allocator made after it reserves.
class Footprint {
 public:
  explicit Footprint(Device device) : device_(device), free_before_(free_bytes()) {}

  /// The peak that the allocator counted, or the fall in the GPU's free memory if that is more: no
  /// allocator is taken at its word alone.
  [[nodiscard]] std::size_t bytes(const tools::Target& target) const {
    const std::size_t fall = free_before_ - std::min(free_before_, free_bytes());
    return std::max(fall, target.peak_reserved_bytes().value_or(0));
  }

  /// `bytes`, as a multiple of `live_bytes`.
  [[nodiscard]] double over(std::size_t live_bytes, const tools::Target& target) const {
    return static_cast<double>(bytes(target)) / static_cast<double>(live_bytes);
  }

 private:
  // The host's free memory moves with every process on the machine.
  [[nodiscard]] std::size_t free_bytes() const {
    return device_.is_host() ? 0 : device_.memory().free_bytes;
  }

  Device device_;
  std::size_t free_before_;
};

}  // namespace quarry::bench
