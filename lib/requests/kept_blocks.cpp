#include "requests/kept_blocks.hpp"

namespace quarry::detail {

void* KeptBlocks::take(std::uint64_t stream_key, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto best = blocks_.lower_bound({stream_key, bytes});
  if (best == blocks_.end() || best->first > std::pair(stream_key, bytes + bytes / 4)) {
    return nullptr;
  }
  const std::size_t size = best->first.second;
  if (size != bytes) true_sizes_[best->second.pointer] = size;
  bytes_ -= size;
  return blocks_.extract(best).mapped().pointer;
}

std::size_t KeptBlocks::keep(std::uint64_t stream_key, StrategyBlock& block) {
  const std::scoped_lock lock(mutex_);
  if (const auto known = true_sizes_.extract(block.pointer)) block.bytes = known.mapped();
  blocks_.emplace(std::pair(stream_key, block.bytes), block);
  return bytes_ += block.bytes;
}

KeptBlocks::Blocks KeptBlocks::take_all() noexcept {
  const std::scoped_lock lock(mutex_);
  bytes_ = 0;
  return std::exchange(blocks_, {});
}

}  // namespace quarry::detail
