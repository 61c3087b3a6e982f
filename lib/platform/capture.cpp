#include "platform/capture.hpp"

#include <utility>

namespace quarry::detail {
namespace {

/// `edges` may be null, which keeps all the nodes.
GraphNodes without_programmatic(const CUgraphNode* nodes, const CUgraphEdgeData* edges,
                                std::size_t count) {
  GraphNodes kept;
  for (std::size_t index = 0; index < count; ++index) {
    const bool is_ordinary =
        edges == nullptr ||
        (edges[index].type == CU_GRAPH_DEPENDENCY_TYPE_DEFAULT && edges[index].from_port == 0);
    if (is_ordinary) kept.push_back(nodes[index]);
  }
  return kept;
}

}  // namespace

CaptureInfo capture_info(CUstream stream) {
  CaptureInfo info;
  CUstreamCaptureStatus status{};
  check(driver.cuStreamGetCaptureInfo(stream, &status, &info.id, &info.graph, nullptr, nullptr,
                                      nullptr),
        "querying a graph capture");
  return info;
}

GraphNodes capture_dependencies(CUstream stream, Edges edges) {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* data = nullptr;
  std::size_t count = 0;
  check(driver.cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &data, &count),
        "querying a graph capture");
  return without_programmatic(nodes, edges == Edges::all ? nullptr : data, count);
}

GraphNodes finished_before(CUgraphNode node) {
  constexpr const char* action = "querying a graph's node";
  std::size_t count = 0;
  check(driver.cuGraphNodeGetDependencies(node, nullptr, nullptr, &count), action);
  if (count == 0) return {};
  GraphNodes nodes(count);
  std::vector<CUgraphEdgeData> edges(count);
  check(driver.cuGraphNodeGetDependencies(node, nodes.data(), edges.data(), &count), action);
  return without_programmatic(nodes.data(), edges.data(), count);
}

StreamMode mode_of(const Epoch& epoch, CUstream stream) {
  if (epoch.is_host()) return StreamMode::running;
  const ContextGuard guard(epoch, stream);
  CUstreamCaptureStatus status{};
  const CUresult result = driver.cuStreamIsCapturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return StreamMode::unusable;
  check(result, "querying a stream");
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) return StreamMode::running;
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? StreamMode::capturing : StreamMode::unusable;
}

void retain_in_capture(CUstream stream, std::shared_ptr<void> object) {
  using Payload = std::shared_ptr<void>;
  constexpr const char* action = "tying memory to a graph";
  CUgraph graph = capture_info(stream).graph;
  auto payload = std::make_unique<Payload>(std::move(object));
  CUuserObject user_object = nullptr;
  check(driver.cuUserObjectCreate(
            &user_object, payload.get(),
            [](void* held) { const std::unique_ptr<Payload> dropped(static_cast<Payload*>(held)); },
            1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        action);
  std::ignore = payload.release();
  const CUresult status =
      driver.cuGraphRetainUserObject(graph, user_object, 1, CU_GRAPH_USER_OBJECT_MOVE);
  if (status != CUDA_SUCCESS) driver.cuUserObjectRelease(user_object, 1);
  check(status, action);
}

}  // namespace quarry::detail
