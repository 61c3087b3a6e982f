#include <cuda_runtime_api.h>
#include <unistd.h>

#include <thread>

#include <quarry/device.hpp>
#include <quarry/error.hpp>

#include "platform/epoch.hpp"

namespace quarry {
namespace {

using detail::check;
using detail::driver;
using detail::supports;

MemoryInfo host_memory() {
  const auto bytes = [](int pages) {
    return static_cast<std::size_t>(sysconf(pages) * sysconf(_SC_PAGESIZE));
  };
  return {.free_bytes = bytes(_SC_AVPHYS_PAGES), .total_bytes = bytes(_SC_PHYS_PAGES)};
}

}  // namespace

Device Device::current() {
  detail::require_gpu(0);
  int ordinal = 0;
  check_cuda(cudaGetDevice(&ordinal), "finding the current device");
  return ordinal;
}

std::vector<Device> Device::gpus() {
  int count = 0;
  if (detail::forked) return {};
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<Device> devices;
  devices.reserve(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) devices.emplace_back(ordinal);
  return devices;
}

std::string Device::to_string() const {
  return is_host() ? "the host device" : "device " + std::to_string(ordinal_);
}

DeviceProperties Device::properties() const {
  if (is_host()) {
    return {.name = "host",
            .total_bytes = host_memory().total_bytes,
            .multiprocessors = static_cast<int>(std::thread::hardware_concurrency()),
            .virtual_memory = true};
  }
  detail::require_gpu(*this);
  cudaDeviceProp cuda{};
  check_cuda(cudaGetDeviceProperties(&cuda, ordinal_), "querying the device");
  return {
      .name = static_cast<const char*>(cuda.name),
      .total_bytes = cuda.totalGlobalMem,
      .compute_major = cuda.major,
      .compute_minor = cuda.minor,
      .multiprocessors = cuda.multiProcessorCount,
      .virtual_memory = driver.has_virtual_memory &&
                        supports(*this, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
      .memory_pools =
          driver.has_memory_pools && supports(*this, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED),
      .managed_memory = cuda.managedMemory != 0,
  };
}

MemoryInfo Device::memory() const {
  if (is_host()) return host_memory();
  const DeviceGuard guard(*this);
  MemoryInfo info;
  check(driver.cuMemGetInfo(&info.free_bytes, &info.total_bytes), "querying the device's memory");
  return info;
}

DeviceGuard::DeviceGuard(Device device) {
  if (device.is_host()) return;
  CUcontext wanted = detail::Epoch::current(device).context();
  CUcontext previous = nullptr;
  check(driver.cuCtxGetCurrent(&previous), "finding the current device");
  if (previous == wanted) return;
  check(driver.cuCtxSetCurrent(wanted), "switching device");
  previous_ = previous;
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) driver.cuCtxSetCurrent(static_cast<CUcontext>(previous_));
}

}  // namespace quarry
