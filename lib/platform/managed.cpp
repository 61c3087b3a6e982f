#include "platform/managed.hpp"

namespace quarry::detail {
namespace {

/// Where the host and a GPU cannot both use managed memory at once, CUDA does not prefetch.
bool can_prefetch(Device device) {
  if (device.is_host()) return true;
  int concurrent = 0;
  check(driver.cuDeviceGetAttribute(&concurrent, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
                                    device.ordinal()),
        "querying the device");
  return concurrent != 0;
}

}  // namespace

void prefetch_managed(const void* pointer, std::size_t bytes, Device owner, Device destination,
                      CUstream stream) {
  if (!can_prefetch(owner) || !can_prefetch(destination)) return;
  CUmemLocation location{};
  location.type = destination.is_host() ? CU_MEM_LOCATION_TYPE_HOST : CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = destination.is_host() ? 0 : destination.ordinal();
  check(
      driver.cuMemPrefetchAsync(reinterpret_cast<CUdeviceptr>(pointer), bytes, location, 0, stream),
      "prefetching");
}

}  // namespace quarry::detail
