#include "platform/capture.hpp"

#include <utility>

namespace quarry::detail {

CaptureInfo capture_info(CUstream stream) {
  CaptureInfo info;
  CUstreamCaptureStatus status{};
  check(driver.cuStreamGetCaptureInfo(stream, &status, &info.id, &info.graph, nullptr, nullptr,
                                      nullptr),
        "querying a graph capture");
  return info;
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
