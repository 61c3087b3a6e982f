#include "core/recorded_blocks.hpp"

#include <algorithm>

#include "support/log.hpp"

namespace quarry::detail {

void RecordedBlocks::add(DeferredBlock& block) {
  // They are dropped here, since a borrowed one may be destroyed after the free.
  const std::vector<Stream> streams = std::exchange(block.record.other_streams, {});
  const std::scoped_lock lock(mutex_);
  queues_[streams.empty() ? nullptr : streams.front().get()].push_back(std::move(block));
  is_empty_ = false;
}

std::list<DeferredBlock> RecordedBlocks::take_finished() {
  std::list<DeferredBlock> finished;
  const std::scoped_lock lock(mutex_);
  attempt("look at a recorded stream", [&] {
    for (auto& [stream, queue] : queues_) {
      while (!queue.empty() && std::ranges::all_of(queue.front().fences, &Fence::passed)) {
        finished.splice(finished.end(), queue, queue.begin());
      }
    }
  });
  std::erase_if(queues_, [](const auto& item) { return item.second.empty(); });
  is_empty_ = queues_.empty();
  return finished;
}

std::list<DeferredBlock> RecordedBlocks::take_all() noexcept {
  std::list<DeferredBlock> all;
  const std::scoped_lock lock(mutex_);
  for (auto& [stream, queue] : queues_) all.splice(all.end(), queue);
  queues_.clear();
  is_empty_ = true;
  return all;
}

}  // namespace quarry::detail
