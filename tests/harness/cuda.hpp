#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <memory>
#include <type_traits>

#include "harness/gpu_count.hpp"

// Plain CUDA, as a user's program would call it beside Quarry.
namespace quarry::test {

/// Throws, and so ends the test, unless `status` is success.
void ok(cudaError_t status, const char* file = __builtin_FILE(), int line = __builtin_LINE());

[[nodiscard]] int current_device();

/// Makes a GPU current for a scope.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  ~CurrentDevice();

  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;

 private:
  int previous_;
};

template <auto destroy>
struct Destroy {
  template <class T>
  void operator()(T* handle) const {
    destroy(handle);
  }
};

template <class Handle, auto destroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<destroy>>;

using RawStream = Owner<cudaStream_t, cudaStreamDestroy>;
using RawEvent = Owner<cudaEvent_t, cudaEventDestroy>;
using RawMemory = Owner<void*, cudaFree>;
using Graph = Owner<cudaGraph_t, cudaGraphDestroy>;
using Executable = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

[[nodiscard]] RawStream raw_stream(unsigned flags = cudaStreamNonBlocking);
[[nodiscard]] RawEvent raw_event(cudaStream_t recorded_on);
[[nodiscard]] RawMemory raw_memory(std::size_t bytes);
[[nodiscard]] Executable instantiate(const Graph& graph);

/// Captures a stream until `end`, or else until the end of the scope.
class Capture {
 public:
  explicit Capture(cudaStream_t stream, cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal);
  ~Capture();

  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  /// Whether nothing has invalidated it so far.
  [[nodiscard]] bool valid() const;

  /// Throws if it was invalidated.
  Graph end();

 private:
  cudaStream_t stream_;
  bool open_ = true;
};

}  // namespace quarry::test

/// Skips the test unless there are `count` GPUs.
#define QUARRY_NEEDS_GPUS(count) \
  if (::quarry::test::gpu_count() < (count)) GTEST_SKIP() << "needs " << (count) << " GPU(s)"

#define QUARRY_NEEDS_PEER_GPUS() \
  if (!::quarry::test::has_peer_gpus()) GTEST_SKIP() << "needs two GPUs with peer access"
