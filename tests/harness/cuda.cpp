#include "harness/cuda.hpp"

#include <stdexcept>
#include <string>

namespace quarry::test {

void ok(cudaError_t status, const char* file, int line) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " +
                         cudaGetErrorName(status));
}

int current_device() {
  int device = 0;
  ok(cudaGetDevice(&device));
  return device;
}

CurrentDevice::CurrentDevice(int device) : previous_(current_device()) {
  if (device != previous_) ok(cudaSetDevice(device));
}

CurrentDevice::~CurrentDevice() {
  int device = previous_;
  cudaGetDevice(&device);
  if (device != previous_) cudaSetDevice(previous_);
}

RawStream raw_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  ok(cudaStreamCreateWithFlags(&stream, flags));
  return RawStream(stream);
}

RawEvent raw_event(cudaStream_t recorded_on) {
  cudaEvent_t handle = nullptr;
  ok(cudaEventCreate(&handle));
  RawEvent event(handle);
  ok(cudaEventRecord(handle, recorded_on));
  return event;
}

RawMemory raw_memory(std::size_t bytes) {
  void* pointer = nullptr;
  ok(cudaMalloc(&pointer, bytes));
  return RawMemory(pointer);
}

Executable instantiate(const Graph& graph) {
  cudaGraphExec_t executable = nullptr;
  ok(cudaGraphInstantiate(&executable, graph.get(), 0));
  return Executable(executable);
}

Capture::Capture(cudaStream_t stream, cudaStreamCaptureMode mode) : stream_(stream) {
  ok(cudaStreamBeginCapture(stream, mode));
}

Capture::~Capture() {
  if (!open_) return;
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
  cudaGetLastError();
}

bool Capture::valid() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  ok(cudaStreamIsCapturing(stream_, &status));
  return status == cudaStreamCaptureStatusActive;
}

Graph Capture::end() {
  open_ = false;
  cudaGraph_t graph = nullptr;
  ok(cudaStreamEndCapture(stream_, &graph));
  return Graph(graph);
}

}  // namespace quarry::test
