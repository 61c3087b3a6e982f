#include "platform/gpu_monitor.hpp"

#include <string>

#include <quarry/error.hpp>

#include "platform/driver.hpp"
#include "support/arithmetic.hpp"
#include "support/format.hpp"
#include "support/library_function.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// In a container, NVML may list only that container's processes. So more memory than this that is
/// not this process's counts as another's. A context alone takes more.
constexpr std::size_t most_unlisted_bytes = 64 * mib;

/// NVML's figures do not add up if the program allocates or frees while they are read.
constexpr int readings = 4;

/// As in "0123abcd-0123-0123-0123-0123456789ab".
std::string uuid_of(Device device) {
  CUuuid id{};
  check(driver.cuDeviceGetUuid(&id, device.ordinal()), "identifying a GPU");
  std::string text;
  for (const char byte : id.bytes) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  for (const std::size_t place : {8, 13, 18, 23}) text.insert(place, 1, '-');
  return text;
}

}  // namespace

GpuMonitor::GpuMonitor(Device device) noexcept {
  attempt("find out whether other processes use the GPU", [&] { open(device); });
}

void GpuMonitor::open(Device device) {
  if (supports(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED)) {
    throw Unsupported("NVML may list all clients of MPS as one");
  }
  const char* library = nvml::library_name;
  get_memory_ = library_function<nvml::GetMemory>(library, "nvmlDeviceGetMemoryInfo_v2");
  list_processes_ =
      library_function<nvml::ListProcesses>(library, "nvmlDeviceGetComputeRunningProcesses_v3");
  auto* find_gpu = library_function<nvml::FindGpu>(library, "nvmlDeviceGetHandleByUUID");
  if (library_function<nvml::Init>(library, "nvmlInit_v2")() != nvml::success)
    throw Error("NVML does not start");
  // The device is a whole GPU, or a MIG instance of one.
  for (const char* kind : {"GPU-", "MIG-"}) {
    void* gpu = nullptr;
    if (find_gpu((kind + uuid_of(device)).c_str(), &gpu) != nvml::success) continue;
    gpu_ = gpu;
    return;
  }
  throw Error("NVML does not know it");
}

// The one process must be this one, whose number may be another for NVML than in its container.
bool GpuMonitor::is_alone() const noexcept {
  for (int reading = 0; reading < readings && gpu_ != nullptr; ++reading) {
    unsigned count = 1;
    nvml::Process own;
    nvml::Memory all;
    if (list_processes_(gpu_, &count, &own) != nvml::success || count != 1 ||
        get_memory_(gpu_, &all) != nvml::success) {
      return false;
    }
    if (own.used_bytes <= all.used_bytes &&
        all.used_bytes - own.used_bytes <= most_unlisted_bytes) {
      return true;
    }
  }
  return false;
}

}  // namespace quarry::detail
