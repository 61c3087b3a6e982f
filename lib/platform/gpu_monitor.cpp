#include "platform/gpu_monitor.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include <quarry/error.hpp>

#include "platform/driver.hpp"
#include "platform/nvml.hpp"
#include "support/arithmetic.hpp"
#include "support/format.hpp"
#include "support/lazy.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// In a container, NVML may list only that container's processes. So more memory than this that is
/// not this process's counts as another's. A context alone takes more.
constexpr std::size_t most_unlisted_bytes = 64 * mib;

struct Nvml {
  static const Nvml& get() {
    static constinit Lazy<Nvml> instance;
    return instance.get();
  }

  template <class Function>
  Function* find(const char* name) const {
    void* function = library != nullptr ? dlsym(library, name) : nullptr;
    if (function == nullptr)
      throw Unsupported(fmt::format("no {} has {}", nvml::library_name, name));
    return reinterpret_cast<Function*>(function);
  }

  void* library = dlopen(nvml::library_name, RTLD_LAZY);
  nvml::Init* init = find<nvml::Init>("nvmlInit_v2");
  nvml::FindGpu* find_gpu = find<nvml::FindGpu>("nvmlDeviceGetHandleByUUID");
  nvml::GetMemory* get_memory = find<nvml::GetMemory>("nvmlDeviceGetMemoryInfo_v2");
  nvml::ListProcesses* list_processes =
      find<nvml::ListProcesses>("nvmlDeviceGetComputeRunningProcesses_v3");
};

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
  attempt("find out whether other processes use the GPU", [&] {
    const Nvml& calls = Nvml::get();
    if (calls.init() != nvml::success) throw Error("NVML does not start");
    // The device is a whole GPU, or a MIG instance of one.
    for (const char* kind : {"GPU-", "MIG-"}) {
      void* gpu = nullptr;
      if (calls.find_gpu((kind + uuid_of(device)).c_str(), &gpu) != nvml::success) continue;
      gpu_ = gpu;
      return;
    }
    throw Error("NVML does not know it");
  });
}

// The one process must be this one, whose number may be another for NVML than in its container.
bool GpuMonitor::is_alone() const noexcept {
  if (gpu_ == nullptr) return false;
  const Nvml& calls = Nvml::get();
  unsigned count = 1;
  nvml::Process own;
  nvml::Memory before;
  nvml::Memory after;
  if (calls.get_memory(gpu_, &before) != nvml::success ||
      calls.list_processes(gpu_, &count, &own) != nvml::success ||
      calls.get_memory(gpu_, &after) != nvml::success) {
    return false;
  }
  // The program may allocate or free between those calls.
  const std::uint64_t used = std::min(before.used_bytes, after.used_bytes);
  return count == 1 && own.used_bytes <= after.total_bytes &&
         used <= own.used_bytes + most_unlisted_bytes;
}

}  // namespace quarry::detail
