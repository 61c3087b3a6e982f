#include <utility>

#include <quarry/error.hpp>
#include <quarry/graph_pool.hpp>

#include "platform/capture.hpp"
#include "requests/allocator_core.hpp"
#include "requests/graph_segments.hpp"

namespace quarry {

GraphPool::GraphPool(std::shared_ptr<Allocator> allocator, std::size_t expected_bytes)
    : allocator_(std::move(allocator)),
      segments_(std::make_shared<detail::GraphSegments>(expected_bytes)) {
  if (allocator_ == nullptr) throw InvalidArgument("a graph pool's allocator cannot be null");
}

void GraphPool::add_capture(StreamRef stream) const {
  detail::AllocatorCore& core = detail::AllocatorCore::of(*allocator_);
  core.requests.require_stream_of_device(stream);
  const detail::Epoch& epoch = core.strategy.epoch();
  if (epoch.is_host()) throw InvalidArgument("the host device has no graphs to put in a pool");
  const detail::StreamMode mode = mode_of(epoch, stream);
  if (mode == detail::StreamMode::unusable && stream.get() != CU_STREAM_LEGACY) {
    throw InvalidArgument("an earlier error has invalidated the stream's capture; begin a new one");
  }
  if (mode != detail::StreamMode::capturing) {
    throw InvalidArgument(
        "the stream is not being captured; call add_capture after cudaStreamBeginCapture");
  }
  const detail::ContextGuard guard(epoch);
  const detail::RelaxedCapture relaxed(epoch);
  const std::shared_ptr<detail::Hold> capture = core.held_blocks.capture_on(stream);
  const auto entry = std::make_shared<detail::PooledCapture>(segments_);
  if (core.held_blocks.join(*capture, entry)->pool != segments_) {
    throw InvalidArgument("this graph is already in another pool");
  }
}

}  // namespace quarry
