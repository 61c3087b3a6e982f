#include "requests/recorded_blocks.hpp"

#include "support/log.hpp"

namespace quarry::detail {

void RecordedBlocks::add(DeferredBlock& block) {
  block.record.other_streams.clear();  // A borrowed one may be destroyed from now on.
  const std::scoped_lock lock(mutex_);
  queues_[block.fences.back()->stream()].push_back(std::move(block));
  is_empty_ = false;
}

std::list<DeferredBlock> RecordedBlocks::take_finished() noexcept {
  std::list<DeferredBlock> finished;
  const std::scoped_lock lock(mutex_);
  attempt("look at a recorded stream", [&] {
    for (auto& [stream, queue] : queues_) {
      while (!queue.empty()) {
        auto& fences = queue.front().fences;
        if (!fences.back()->is_lost() && !fences.back()->passed()) break;
        std::list<DeferredBlock>& next =
            fences.size() == 1 ? finished : queues_[fences[fences.size() - 2]->stream()];
        fences.pop_back();
        next.splice(next.end(), queue, queue.begin());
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
