#include "platform/driver.hpp"

#include <cuda_runtime_api.h>

#include <string>

#include <quarry/error.hpp>

#include "support/log.hpp"

namespace quarry::detail {
namespace {

void* look_up(const char* name, unsigned version) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableLegacyStream),
             "loading the CUDA driver");
  // A missing function is reported as a success.
  if (function == nullptr) throw Unsupported(std::string("the CUDA driver has no ") + name);
  return function;
}

}  // namespace

Driver driver;

void load_driver() {
  [[maybe_unused]] static const bool loaded = [] {
#define QUARRY_LOAD(name, version) \
  driver.name = reinterpret_cast<PFN_##name##_v##version>(look_up(#name, version));
    QUARRY_DRIVER_FUNCTIONS(QUARRY_LOAD)
#undef QUARRY_LOAD
    return true;
  }();
}

bool supports(Device device, CUdevice_attribute feature) {
  int value = 0;
  check(driver.cuDeviceGetAttribute(&value, feature, device.ordinal()), "querying the device");
  return value != 0;
}

void prefetch_managed(const void* pointer, std::size_t bytes, Device owner, Device destination,
                      CUstream stream) {
  // Where the host and a GPU cannot both use managed memory at once, CUDA does not prefetch.
  for (const Device device : {owner, destination}) {
    if (!device.is_host() && !supports(device, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)) {
      return;
    }
  }
  check(driver.cuMemPrefetchAsync(address_of(pointer), bytes, location_of(destination), 0, stream),
        "prefetching");
}

void check(CUresult status, const char* action) {
  // The driver and the runtime number their errors alike.
  if (status != CUDA_SUCCESS) throw CudaError(static_cast<cudaError_t>(status), action);
}

bool had_memory(CUresult status, const char* action) {
  if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
  check(status, action);
  return true;
}

bool had_memory(cudaError_t status, const char* action) {
  if (status != cudaSuccess) cudaGetLastError();
  return had_memory(static_cast<CUresult>(status), action);
}

void check_quietly(cudaError_t status, const char* action) noexcept {
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return;
  cudaGetLastError();
  log(Level::warn, "could not ", action, ": ", cudaGetErrorString(status));
}

}  // namespace quarry::detail
