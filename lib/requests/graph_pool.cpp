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
  if (mode_of(epoch, stream) != detail::StreamMode::capturing) {
    throw InvalidArgument(
        "the stream is not being captured; call add_capture after cudaStreamBeginCapture");
  }
  const detail::ContextGuard guard(epoch);
  const detail::RelaxedCapture relaxed(epoch);
  const std::shared_ptr<detail::Hold> capture = core.held_blocks.capture_on(stream);
  const auto earlier_pool = core.held_blocks.join(*capture, segments_);
  if (earlier_pool == nullptr) return segments_->serve(capture->capture_id);
  if (earlier_pool != segments_) throw InvalidArgument("this graph is already in another pool");
}

}  // namespace quarry
