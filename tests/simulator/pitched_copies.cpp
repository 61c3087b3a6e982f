// The runtime's pitched and peer copies, as one plain copy for each row.

#include <cuda_runtime_api.h>

#include <type_traits>

#include "simulator/model.hpp"

using namespace quarry::sim;  // NOLINT(google-build-using-namespace)

namespace {

template <class Parameters>
void copy_box(const Parameters& box, cudaStream_t stream) {
  const cudaExtent& extent = box.extent;
  for (const cudaPitchedPtr& end : {box.dstPtr, box.srcPtr}) {
    if (end.pitch < extent.width || end.pitch > 0x7FFF'FFFF || end.ysize < extent.height) {
      reject(CUDA_ERROR_INVALID_VALUE, "a pitch is smaller than the copy, or too large");
    }
  }
  for (std::size_t z = 0; z < extent.depth; ++z) {
    for (std::size_t y = 0; y < extent.height; ++y) {
      const auto row = [&](const cudaPitchedPtr& end) {
        return reinterpret_cast<CUdeviceptr>(end.ptr) + (z * end.ysize + y) * end.pitch;
      };
      copy(row(box.dstPtr), row(box.srcPtr), extent.width, stream,
           std::is_same_v<Parameters, cudaMemcpy3DPeerParms>);
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMemcpy3DAsync(const cudaMemcpy3DParms* box, cudaStream_t stream) {
  return context_call(__func__, Injection::allowed, [&] { copy_box(*box, stream); });
}

cudaError_t cudaMemcpy3DPeerAsync(const cudaMemcpy3DPeerParms* box, cudaStream_t stream) {
  return context_call(__func__, Injection::allowed, [&] { copy_box(*box, stream); });
}

cudaError_t cudaMemcpyPeerAsync(void* destination, int /*destination_device*/, const void* source,
                                int /*source_device*/, size_t size, cudaStream_t stream) {
  return context_call(__func__, Injection::allowed, [&] {
    copy(reinterpret_cast<CUdeviceptr>(destination), reinterpret_cast<CUdeviceptr>(source), size,
         stream, true);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
