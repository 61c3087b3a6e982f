#include "platform/fence.hpp"

#include <cuda_runtime_api.h>

#include <quarry/error.hpp>

#include "platform/capture.hpp"

namespace quarry::detail {

Fence::Fence(const Epoch& epoch, unsigned flags) : epoch_(epoch) {
  if (epoch.is_host()) return;
  const ContextGuard guard(epoch);
  check(driver.cuEventCreate(&event_, flags), "creating an event");
}

Fence::~Fence() {
  if (event_ != nullptr && epoch_.alive()) driver.cuEventDestroy(event_);
}

std::shared_ptr<Fence> Fence::behind(const Epoch& epoch, CUstream stream) {
  auto fence = std::make_shared<Fence>(epoch);
  fence->record(stream);
  return fence;
}

std::shared_ptr<const Fence> Fence::none() noexcept {
  static const Fence passed{Epoch()};
  return {std::shared_ptr<void>(), &passed};
}

void Fence::record(CUstream stream) {
  if (event_ == nullptr) return;
  const ContextGuard guard(epoch_, stream);
  check(driver.cuEventRecord(event_, stream), "recording an event");
}

bool Fence::passed() const {
  if (event_ == nullptr) return true;
  const RelaxedCapture relaxed(epoch_);
  const CUresult status = driver.cuEventQuery(event_);
  if (status == CUDA_ERROR_NOT_READY) return false;
  check(status, "querying an event");
  return true;
}

void Fence::wait() const {
  if (event_ == nullptr) return;
  const RelaxedCapture relaxed(epoch_);
  check(driver.cuEventSynchronize(event_), "waiting for an event");
}

void Fence::hold_back(const Epoch& epoch, CUstream stream) const {
  if (event_ == nullptr) return;
  if (epoch.is_host()) return wait();
  const ContextGuard guard(epoch, stream);
  check(driver.cuStreamWaitEvent(stream, event_, 0), "ordering two streams");
}

void wait_for_stream(const Epoch& epoch, CUstream stream) {
  if (epoch.is_host()) return;
  const ContextGuard guard(epoch, stream);
  const RelaxedCapture relaxed(epoch);
  check(driver.cuStreamSynchronize(stream), "waiting for a stream");
}

void start_callback_thread(const Epoch& epoch, CUstream stream) {
  if (epoch.is_host()) return;
  const RelaxedCapture relaxed(epoch);
  check(driver.cuLaunchHostFunc(
            stream, [](void* /*data*/) {}, nullptr),
        "starting CUDA's callback thread");
}

void wait_for_device(const Epoch& epoch) {
  if (epoch.is_host()) return;
  constexpr const char* action = "waiting for the device";
  const ContextGuard guard(epoch);
  const RelaxedCapture relaxed(epoch);
  // Synchronising the context ruins every capture on the device, even in relaxed mode. Freeing
  // device or pinned memory waits for the same work and does not, so that is tried first.
  void* token = nullptr;
  if (cudaMalloc(&token, 1) == cudaSuccess) return check_cuda(cudaFree(token), action);
  cudaGetLastError();
  if (driver.cuMemHostAlloc(&token, 1, 0) == CUDA_SUCCESS) {
    return check(driver.cuMemFreeHost(token), action);
  }
  check(driver.cuCtxSynchronize(), action);
}

}  // namespace quarry::detail
