#include <algorithm>
#include <memory>
#include <utility>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

/// The rule of `cuThreadExchangeStreamCaptureMode`.
bool restricts(const Capture& capture, const Thread& thread) {
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == thread.id) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
         thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

}  // namespace

void invalidate(Capture& capture, CUresult status, const std::string& reason) {
  capture.invalidated = true;
  reject(status, "a capture was invalidated: " + reason);
}

void forbid_during_capture() {
  for (const Stream* stream : machine().capturing) {
    Capture& capture = *stream->position.capture;
    if (restricts(capture, this_thread())) {
      invalidate(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 "this call needs the relaxed mode");
    }
  }
}

void forbid_while_capturing(const Stream& stream) {
  if (const auto& capture = stream.position.capture) {
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               "no mode allows this call on its stream");
  }
}

Stream* capturing_blocking_stream(const Gpu& gpu) {
  for (Stream* stream : machine().capturing) {
    if (stream->gpu == &gpu && stream->kind == Stream::Kind::blocking) return stream;
  }
  return nullptr;
}

void leave_capture(Capture& capture) {
  capture.ended = true;
  std::shared_ptr<Capture> keep;
  std::erase_if(machine().capturing, [&](Stream* stream) {
    if (stream->position.capture.get() != &capture) return false;
    keep = std::exchange(stream->position.capture, nullptr);
    stream->position.nodes.clear();
    stream->position.dependencies.clear();
    return true;
  });
}

void stream_begin_capture(CUstream handle, CUstreamCaptureMode mode) {
  Machine& m = machine();
  Stream& stream = find_stream(handle);
  if (stream.kind == Stream::Kind::legacy) fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  if (stream.position.capture) fail(CUDA_ERROR_ILLEGAL_STATE);
  stream.position.capture = std::make_shared<Capture>(
      Capture{m.next_id(), this_thread().id, stream.id, mode, m.graphs.add({})});
  m.capturing.push_back(&stream);
}

void stream_end_capture(CUstream handle, CUgraph* graph) {
  const Stream& stream = find_stream(handle);
  const std::shared_ptr<Capture> capture = stream.position.capture;
  if (!capture) fail(CUDA_ERROR_ILLEGAL_STATE);
  if (capture->origin != stream.id) fail(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != this_thread().id) {
    fail(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
  }
  const bool joined =
      stream.position.nodes.size() == machine().graphs.at(capture->graph).nodes.size();
  leave_capture(*capture);
  *graph = capture->graph;
  if (joined && !capture->invalidated) return;

  graph_destroy(std::exchange(*graph, nullptr));
  fail(capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                            : CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

void stream_is_capturing(CUstream handle, CUstreamCaptureStatus* status) {
  stream_get_capture_info(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

void stream_get_capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                             CUgraph* graph, const CUgraphNode** dependencies,
                             const CUgraphEdgeData** edges, std::size_t* count) {
  const Stream& stream = find_stream(handle);
  if (stream.kind == Stream::Kind::legacy && capturing_blocking_stream(*stream.gpu) != nullptr) {
    fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  }
  const auto& capture = stream.position.capture;
  if (!capture) {
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
  } else if (capture->invalidated) {
    *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  } else {
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    if (id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = capture->graph;
    if (dependencies != nullptr) *dependencies = stream.position.dependencies.data();
    if (edges != nullptr) *edges = nullptr;  // All are ordinary.
    if (count != nullptr) *count = stream.position.dependencies.size();
  }
}

void graph_node_get_dependencies(CUgraphNode node, CUgraphNode* dependencies,
                                 CUgraphEdgeData* edges, std::size_t* count) {
  const auto& all = *reinterpret_cast<const std::vector<CUgraphNode>*>(node);
  *count = dependencies != nullptr ? std::min(*count, all.size()) : all.size();
  if (dependencies != nullptr) std::copy_n(all.begin(), *count, dependencies);
  if (edges != nullptr) std::fill_n(edges, *count, CUgraphEdgeData{});
}

void thread_exchange_capture_mode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread().capture_mode);
}

}  // namespace quarry::sim
