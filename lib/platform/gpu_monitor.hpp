#pragma once

#include <quarry/device.hpp>

#include "platform/nvml.hpp"

namespace quarry::detail {

/// Tells whether other processes use a GPU. CUDA cannot, so it asks NVML, the driver's library that
/// is behind nvidia-smi.
class GpuMonitor {
 public:
  /// Loads that library, which takes 16 ms on an H100. A failure is only logged.
  explicit GpuMonitor(Device device) noexcept;

  /// Whether this process is the only one. False if that cannot be told.
  [[nodiscard]] bool is_alone() const noexcept;

 private:
  void open(Device device);

  nvml::GetMemory* get_memory_ = nullptr;
  nvml::ListProcesses* list_processes_ = nullptr;
  void* gpu_ = nullptr;
};

}  // namespace quarry::detail
