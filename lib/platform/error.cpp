#include <cuda_runtime_api.h>

#include <quarry/error.hpp>

namespace quarry {

CudaError::CudaError(cudaError_t code, const std::string& action)
    : Error(action + " failed: " + cudaGetErrorString(code) + " (" + cudaGetErrorName(code) + ")"),
      code_(code) {}

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw CudaError(status, action);
}

}  // namespace quarry
