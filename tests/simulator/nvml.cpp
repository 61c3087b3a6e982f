// The simulated NVML. The test program has that library's name, and exports these functions.

#include "platform/nvml.hpp"

#include <string>

#include "simulator/machine.hpp"

namespace quarry::sim {
namespace {

namespace nvml = detail::nvml;

constexpr nvml::Status not_found = 6;
constexpr nvml::Status list_too_short = 7;
constexpr nvml::Status no_driver = 9;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

[[gnu::visibility("default")]] nvml::Status nvmlInit_v2() {
  const Lock lock;
  return machine().missing_functions.contains("nvmlInit_v2") ? no_driver : nvml::success;
}

// Device 1 is a MIG instance.
[[gnu::visibility("default")]] nvml::Status nvmlDeviceGetHandleByUUID(const char* uuid,
                                                                      void** handle) {
  const Lock lock;
  for (Gpu& gpu : machine().gpus) {
    const std::string kind = gpu.ordinal == 1 ? "MIG" : "GPU";
    if (uuid != kind + "-f0010203-0405-0607-0809-0a0b0c0d0e0" + std::to_string(gpu.ordinal))
      continue;
    *handle = &gpu;
    return nvml::success;
  }
  return not_found;
}

[[gnu::visibility("default")]] nvml::Status nvmlDeviceGetMemoryInfo_v2(void* handle,
                                                                       nvml::Memory* memory) {
  const Lock lock;
  memory->total_bytes = device_bytes;
  memory->free_bytes = static_cast<const Gpu*>(handle)->free_bytes();
  memory->used_bytes = device_bytes - memory->free_bytes;
  return nvml::success;
}

[[gnu::visibility("default")]] nvml::Status nvmlDeviceGetComputeRunningProcesses_v3(
    void* handle, unsigned* count, nvml::Process* processes) {
  const Lock lock;
  const Gpu& gpu = *static_cast<const Gpu*>(handle);
  const unsigned room = std::exchange(*count, 1 + gpu.other_processes);
  if (room < *count) return list_too_short;
  processes->used_bytes = gpu.used_bytes + gpu.bytes_only_listed;
  return nvml::success;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace quarry::sim
