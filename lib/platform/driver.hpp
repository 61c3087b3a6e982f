#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <driver_types.h>

#include <cstddef>

#include <quarry/device.hpp>

namespace quarry::detail {

/// The bytes by which the driver's own pool grows and shrinks.
inline constexpr std::size_t driver_pool_step = std::size_t{32} << 20U;

// Each driver function that Quarry calls, with the CUDA version whose signature it expects.
// clang-format off
#define QUARRY_REQUIRED_FUNCTIONS(X)            \
  X(cuCtxGetCurrent, 4000)                      \
  X(cuCtxGetDevice, 2000)                       \
  X(cuCtxGetId, 12000)                          \
  X(cuCtxSetCurrent, 4000)                      \
  X(cuCtxSynchronize, 2000)                     \
  X(cuDeviceCanAccessPeer, 4000)                \
  X(cuDeviceGetAttribute, 2000)                 \
  X(cuDevicePrimaryCtxRetain, 7000)             \
  X(cuEventCreate, 2000)                        \
  X(cuEventDestroy, 4000)                       \
  X(cuEventQuery, 2000)                         \
  X(cuEventRecord, 2000)                        \
  X(cuEventSynchronize, 2000)                   \
  X(cuLaunchHostFunc, 10000)                    \
  X(cuMemAlloc, 3020)                           \
  X(cuMemFree, 3020)                            \
  X(cuMemFreeHost, 2000)                        \
  X(cuMemGetInfo, 3020)                         \
  X(cuMemHostAlloc, 2020)                       \
  X(cuMemcpyAsync, 4000)                        \
  X(cuMemsetD8Async, 3020)                      \
  X(cuPointerGetAttributes, 7000)               \
  X(cuStreamCreate, 2000)                       \
  X(cuStreamDestroy, 4000)                      \
  X(cuStreamGetCtx, 12050)                      \
  X(cuStreamGetFlags, 5050)                     \
  X(cuStreamGetId, 12000)                       \
  X(cuStreamIsCapturing, 10000)                 \
  X(cuStreamQuery, 2000)                        \
  X(cuStreamSynchronize, 2000)                  \
  X(cuStreamWaitEvent, 3020)                    \
  X(cuThreadExchangeStreamCaptureMode, 10010)

// A driver that lacks one of the others loses only the feature that calls it.
#define QUARRY_VIRTUAL_MEMORY_FUNCTIONS(X)      \
  X(cuMemAddressFree, 10020)                    \
  X(cuMemAddressReserve, 10020)                 \
  X(cuMemCreate, 10020)                         \
  X(cuMemGetAllocationGranularity, 10020)       \
  X(cuMemMap, 10020)                            \
  X(cuMemRelease, 10020)                        \
  X(cuMemSetAccess, 10020)                      \
  X(cuMemUnmap, 10020)

#define QUARRY_MEMORY_POOL_FUNCTIONS(X)         \
  X(cuMemAllocFromPoolAsync, 11020)             \
  X(cuMemFreeAsync, 11020)                      \
  X(cuMemPoolCreate, 11020)                     \
  X(cuMemPoolDestroy, 11020)                    \
  X(cuMemPoolGetAttribute, 11020)               \
  X(cuMemPoolSetAccess, 11020)                  \
  X(cuMemPoolSetAttribute, 11020)               \
  X(cuMemPoolTrimTo, 11020)

#define QUARRY_OTHER_FUNCTIONS(X)               \
  X(cuCtxEnablePeerAccess, 4000)                \
  X(cuCtxGetFlags, 7000)                        \
  X(cuCtxRecordEvent, 12050)                    \
  X(cuCtxSetFlags, 12010)                       \
  X(cuCtxWaitEvent, 12050)                      \
  X(cuDeviceGetDefaultMemPool, 11020)           \
  X(cuDeviceGetMemPool, 11020)                  \
  X(cuDevicePrimaryCtxGetState, 7000)           \
  X(cuDevicePrimaryCtxRelease, 11000)           \
  X(cuEventElapsedTime, 12080)                  \
  X(cuGraphNodeGetDependencies, 12030)          \
  X(cuGraphRetainUserObject, 11030)             \
  X(cuMemAllocManaged, 6000)                    \
  X(cuMemExportToShareableHandle, 10020)        \
  X(cuMemHostGetDevicePointer, 3020)            \
  X(cuMemHostRegister, 6050)                    \
  X(cuMemHostUnregister, 4000)                  \
  X(cuMemImportFromShareableHandle, 10020)      \
  X(cuMemPrefetchAsync, 12020)                  \
  X(cuStreamBatchMemOp, 11070)                  \
  X(cuStreamGetCaptureInfo, 12030)              \
  X(cuUserObjectCreate, 11030)                  \
  X(cuUserObjectRelease, 11030)
// clang-format on

/// The driver API, looked up through the runtime so that the library loads without a driver.
///
/// It is preferred to the runtime API throughout: its calls cost a third as much, take no lock
/// that threads share, and leave the caller's `cudaGetLastError` alone.
struct Driver {
#define QUARRY_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  QUARRY_REQUIRED_FUNCTIONS(QUARRY_DECLARE)
  QUARRY_VIRTUAL_MEMORY_FUNCTIONS(QUARRY_DECLARE)
  QUARRY_MEMORY_POOL_FUNCTIONS(QUARRY_DECLARE)
  QUARRY_OTHER_FUNCTIONS(QUARRY_DECLARE)
#undef QUARRY_DECLARE

  bool has_virtual_memory = false;
  bool has_memory_pools = false;
};

/// Filled in by `load_driver`, which has run by the time a GPU has an `Epoch`.
extern Driver driver;

/// Looks every function up, once. Throws if a required one is missing. Any other that is missing
/// throws `Unsupported` when it is called.
void load_driver();

/// `pointer` as the driver takes it.
inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

/// Whether `stream` names a stream of whichever context is current.
inline bool is_default_stream(CUstream stream) {
  return stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

/// `device` as the driver takes it.
inline CUmemLocation location_of(Device device) {
  if (device.is_host()) return {.type = CU_MEM_LOCATION_TYPE_HOST, .id = 0};
  return {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device.ordinal()};
}

/// Whether a GPU has `feature`.
[[nodiscard]] bool supports(Device device, CUdevice_attribute feature);

/// Whether memory that CUDA knows is pinned or managed, so that the host may write it at any time.
[[nodiscard]] bool is_host_visible(const void* pointer);

/// Starts moving managed memory to `destination`, on a running `stream` of the current GPU `owner`.
/// Does nothing where CUDA cannot.
void prefetch_managed(const void* pointer, std::size_t bytes, Device owner, Device destination,
                      CUstream stream);

/// Throws a `CudaError` that names `action` unless `status` is success.
void check(CUresult status, const char* action);

/// Like `check`, but answers a lack of memory with false.
[[nodiscard]] bool had_memory(CUresult status, const char* action);

/// The same for a call of the runtime API, whose failure it takes out of `cudaGetLastError`.
[[nodiscard]] bool had_memory(cudaError_t status, const char* action);

/// Logs an error if a call that gives memory back has failed. After a kernel's fault they all fail,
/// which is only a warning: the next call that needs the device throws that error.
void check_quietly(CUresult status, const char* action) noexcept;

/// The same for a call of the runtime API, whose failure it takes out of `cudaGetLastError`.
void check_quietly(cudaError_t status, const char* action) noexcept;

}  // namespace quarry::detail
