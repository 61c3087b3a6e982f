#pragma once

#include <quarry/device.hpp>

namespace quarry::detail {

/// Tells whether other processes use a GPU. CUDA cannot, so it asks NVML, the driver's library that
/// is behind nvidia-smi.
class GpuMonitor {
 public:
  /// Loads that library, which takes some tens of milliseconds. A failure is only logged.
  explicit GpuMonitor(Device device) noexcept;

  /// Whether this process is the only one. False if that cannot be told.
  [[nodiscard]] bool is_alone() const noexcept;

 private:
  void* gpu_ = nullptr;
};

}  // namespace quarry::detail
