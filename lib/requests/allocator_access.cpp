#include "requests/allocator_access.hpp"

#include "requests/allocator_core.hpp"

namespace quarry::detail {

const Epoch& epoch_of(Allocator& allocator) noexcept {
  return AllocatorCore::of(allocator).strategy.epoch();
}

RequestPath& requests_of(Allocator& allocator) noexcept {
  return AllocatorCore::of(allocator).requests;
}

BlockTable& blocks_of(Allocator& allocator) noexcept { return AllocatorCore::of(allocator).blocks; }

BlockChunks chunks_under(Allocator& allocator, StrategyBlock bytes) {
  StrategyCalls& strategy = AllocatorCore::of(allocator).strategy;
  BlockChunks own = strategy.shareable_chunks().chunk_under(bytes.pointer);
  if (!own.chunks.empty() || strategy.builtin() == nullptr) return own;
  return strategy.builtin()->chunks_under(bytes);
}

std::shared_ptr<Hold> make_hold_for_processes(Allocator& allocator) {
  return AllocatorCore::of(allocator).held_blocks.make_hold(Hold::Kind::processes);
}

}  // namespace quarry::detail
