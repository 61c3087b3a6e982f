#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>

#include "harness/cuda.hpp"

/// A driver function, looked up as Quarry does it.
#define QUARRY_RAW(name, version) \
  reinterpret_cast<PFN_##name##_v##version>(::quarry::test::look_up(#name, version))

// The driver API without Quarry, for the tests of the simulator's own rules.
namespace quarry::test {

inline void* look_up(const char* name, unsigned version) {
  void* function = nullptr;
  ok(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableLegacyStream));
  return function;
}

inline void ok(CUresult status, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  ok(static_cast<cudaError_t>(status), file, line);
}

inline void* pointer_to(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

/// A chunk of device 0's memory at two addresses, followed by a reserved range with no mapping.
class MappedTwice {
 public:
  static constexpr std::size_t size = std::size_t{4} << 20;

  MappedTwice() {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    const CUmemAccessDesc grant{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ok(QUARRY_RAW(cuMemCreate, 10020)(&handle_, size, &properties, 0));
    ok(QUARRY_RAW(cuMemAddressReserve, 10020)(&base_, 3 * size, 0, 0, 0));
    ok(QUARRY_RAW(cuMemMap, 10020)(base_, size, 0, handle_, 0));
    ok(QUARRY_RAW(cuMemMap, 10020)(base_ + size, size, 0, handle_, 0));
    ok(QUARRY_RAW(cuMemSetAccess, 10020)(base_, 2 * size, &grant, 1));
  }

  ~MappedTwice() {
    QUARRY_RAW(cuMemUnmap, 10020)(base_, 2 * size);
    QUARRY_RAW(cuMemRelease, 10020)(handle_);
    QUARRY_RAW(cuMemAddressFree, 10020)(base_, 3 * size);
  }

  MappedTwice(const MappedTwice&) = delete;
  MappedTwice& operator=(const MappedTwice&) = delete;

  [[nodiscard]] void* first() const { return pointer_to(base_); }
  [[nodiscard]] void* second() const { return pointer_to(base_ + size); }
  [[nodiscard]] CUdeviceptr unmapped() const { return base_ + (2 * size); }
  [[nodiscard]] CUmemGenericAllocationHandle handle() const { return handle_; }

 private:
  CUmemGenericAllocationHandle handle_ = 0;
  CUdeviceptr base_ = 0;
};

/// A memory pool on device 0.
class RawPool {
 public:
  RawPool() {
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    ok(QUARRY_RAW(cuMemPoolCreate, 11020)(&handle_, &properties));
  }

  ~RawPool() { QUARRY_RAW(cuMemPoolDestroy, 11020)(handle_); }

  RawPool(const RawPool&) = delete;
  RawPool& operator=(const RawPool&) = delete;

  [[nodiscard]] CUmemoryPool get() const { return handle_; }

  [[nodiscard]] CUdeviceptr allocate(std::size_t bytes, CUstream stream) const {
    CUdeviceptr address = 0;
    ok(QUARRY_RAW(cuMemAllocFromPoolAsync, 11020)(&address, bytes, handle_, stream));
    return address;
  }

  [[nodiscard]] cuuint64_t attribute(CUmemPool_attribute which) const {
    cuuint64_t value = 0;
    ok(QUARRY_RAW(cuMemPoolGetAttribute, 11020)(handle_, which, &value));
    return value;
  }

 private:
  CUmemoryPool handle_ = nullptr;
};

}  // namespace quarry::test
