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
