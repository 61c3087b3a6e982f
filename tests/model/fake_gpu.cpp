#include "model/fake_gpu.hpp"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

// A stream and an event are each the time at which their work is finished.
struct CUstream_st {
  double done_ns = 0;
};
struct CUevent_st {
  double done_ns = 0;
};
struct CUctx_st {};

namespace quarry::model {
namespace {

// What each call takes on an H100, in ns. Those on chunks take as long for any size.
constexpr double query_ns = 16;
constexpr double event_ns = 200;
constexpr double create_ns = 12'000;
constexpr double map_ns = 38'000;  // With the call that opens the chunk to the device.
constexpr double unmap_ns = 26'000;
constexpr double release_ns = 17'000;
constexpr double launch_ns = 4'000;

constexpr std::size_t device_bytes = std::size_t{79} << 30U;
constexpr std::size_t page_bytes = std::size_t{2} << 20U;

struct Gpu {
  Counts counts;
  CUctx_st context;
  CUstream_st legacy_stream;
  double filled_until_ns = 0;
  double all_done_ns = 0;
  std::size_t used_bytes = 0;
  CUdeviceptr next_address = CUdeviceptr{1} << 40U;
  CUmemGenericAllocationHandle last_chunk = 0;
  std::unordered_map<CUmemGenericAllocationHandle, std::size_t> chunk_sizes;
  std::map<CUdeviceptr, std::size_t> mappings;
  std::vector<std::pair<CUhostFn, void*>> host_functions;
};

// Never destroyed, since allocators may end with the process.
Gpu& gpu = *new Gpu;

CUresult charge(double ns) {
  gpu.counts.ns += ns;
  return CUDA_SUCCESS;
}

template <class T>
CUresult answer(T* result, std::type_identity_t<T> value, double ns = 0) {
  *result = value;
  return charge(ns);
}

double& done_ns(CUstream stream) {
  return (stream == CU_STREAM_LEGACY || stream == nullptr ? &gpu.legacy_stream : stream)->done_ns;
}

CUresult wait_for_device() {
  ++gpu.counts.device_waits;
  wait_until(gpu.all_done_ns);
  for (const auto& [function, data] : std::exchange(gpu.host_functions, {})) function(data);
  return charge(launch_ns);
}

CUresult create_chunk(CUmemGenericAllocationHandle* chunk, std::size_t bytes) {
  if (gpu.used_bytes + bytes > device_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  ++gpu.counts.created_chunks;
  gpu.used_bytes += bytes;
  gpu.chunk_sizes[++gpu.last_chunk] = bytes;
  return answer(chunk, gpu.last_chunk, create_ns);
}

CUresult release_chunk(CUmemGenericAllocationHandle chunk) {
  gpu.used_bytes -= gpu.chunk_sizes.extract(chunk).mapped();
  return charge(release_ns);
}

CUresult map(CUdeviceptr start, std::size_t bytes) {
  ++gpu.counts.mapped_chunks;
  return gpu.mappings.emplace(start, bytes).second ? charge(map_ns) : CUDA_ERROR_INVALID_VALUE;
}

CUresult unmap(CUdeviceptr start, std::size_t bytes) {
  const auto first = gpu.mappings.find(start);
  if (first == gpu.mappings.end()) return CUDA_ERROR_INVALID_VALUE;
  const auto last = gpu.mappings.lower_bound(start + bytes);
  charge(unmap_ns * static_cast<double>(std::distance(first, last)));
  gpu.mappings.erase(first, last);
  return CUDA_SUCCESS;
}

template <class Lambda>
void* address_of(Lambda lambda) {
  return reinterpret_cast<void*>(+lambda);
}

/// The driver's functions that do anything. Each takes only the leading arguments that it uses.
// NOLINTBEGIN(cppcoreguidelines-owning-memory)
const std::map<std::string_view, void*> functions{
    {"cuCtxGetCurrent", address_of([](CUcontext* out) { return answer(out, &gpu.context); })},
    {"cuDevicePrimaryCtxRetain",
     address_of([](CUcontext* out) { return answer(out, &gpu.context); })},
    {"cuCtxGetId",
     address_of([](CUcontext, unsigned long long* out) { return answer(out, 1, query_ns); })},
    {"cuCtxSynchronize", address_of([] { return wait_for_device(); })},
    {"cuMemFree", address_of([] { return wait_for_device(); })},
    {"cuDeviceGetAttribute", address_of([](int* out) { return answer(out, 1); })},
    {"cuMemGetInfo", address_of([](std::size_t* free, std::size_t* total) {
       *free = device_bytes - gpu.used_bytes;
       return answer(total, device_bytes);
     })},
    {"cuLaunchHostFunc", address_of([](CUstream, CUhostFn function, void* data) {
       gpu.host_functions.emplace_back(function, data);
       return CUDA_SUCCESS;
     })},

    {"cuStreamCreate", address_of([](CUstream* out) { return answer(out, new CUstream_st); })},
    {"cuStreamGetCtx",
     address_of([](CUstream, CUcontext* out) { return answer(out, &gpu.context, query_ns); })},
    {"cuStreamGetId", address_of([](CUstream stream, unsigned long long* out) {
       return answer(out, reinterpret_cast<std::uintptr_t>(stream), query_ns);
     })},
    {"cuStreamIsCapturing", address_of([](CUstream, CUstreamCaptureStatus* out) {
       return answer(out, CU_STREAM_CAPTURE_STATUS_NONE, query_ns);
     })},
    {"cuStreamSynchronize", address_of([](CUstream stream) {
       wait_until(done_ns(stream));
       return CUDA_SUCCESS;
     })},
    {"cuStreamWaitEvent", address_of([](CUstream stream, CUevent event) {
       done_ns(stream) = std::max(done_ns(stream), event->done_ns);
       return charge(event_ns);
     })},

    {"cuEventCreate",
     address_of([](CUevent* out) { return answer(out, new CUevent_st, event_ns); })},
    {"cuEventDestroy", address_of([](CUevent event) {
       delete event;
       return charge(event_ns);
     })},
    {"cuEventRecord", address_of([](CUevent event, CUstream stream) {
       ++gpu.counts.fences;
       return answer(&event->done_ns, done_ns(stream), event_ns);
     })},
    {"cuEventQuery", address_of([](CUevent event) {
       charge(event_ns);
       return event->done_ns <= gpu.counts.ns ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
     })},
    {"cuEventSynchronize", address_of([](CUevent event) {
       wait_until(event->done_ns);
       return CUDA_SUCCESS;
     })},

    {"cuMemGetAllocationGranularity",
     address_of([](std::size_t* out) { return answer(out, page_bytes); })},
    {"cuMemAddressReserve", address_of([](CUdeviceptr* out, std::size_t bytes) {
       return answer(out, std::exchange(gpu.next_address, gpu.next_address + bytes), create_ns);
     })},
    {"cuMemCreate", reinterpret_cast<void*>(create_chunk)},
    {"cuMemRelease", reinterpret_cast<void*>(release_chunk)},
    {"cuMemMap", reinterpret_cast<void*>(map)},
    {"cuMemUnmap", reinterpret_cast<void*>(unmap)},
};
// NOLINTEND(cppcoreguidelines-owning-memory)

}  // namespace

Counts counts() { return gpu.counts; }

void launch(cudaStream_t stream, double ns, Fills fills) {
  charge(launch_ns);
  double& done = done_ns(stream);
  done = std::max({done, gpu.counts.ns, fills == Fills::the_gpu ? gpu.filled_until_ns : 0}) + ns;
  if (fills == Fills::the_gpu) gpu.filled_until_ns = done;
  gpu.all_done_ns = std::max(gpu.all_done_ns, done);
}

double finish_time(cudaStream_t stream) { return done_ns(stream); }

void wait_until(double ns) { gpu.counts.ns = std::max(gpu.counts.ns, ns); }

}  // namespace quarry::model

// The program's own definitions come before libcudart's.
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int /*device*/) {
  prop->totalGlobalMem = quarry::model::device_bytes;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*driverStatus*/) {
  using quarry::model::functions;
  const auto known = functions.find(symbol);
  *funcPtr = known != functions.end() ? known->second
                                      : quarry::model::address_of([] { return CUDA_SUCCESS; });
  return cudaSuccess;
}

}  // extern "C"
