#include "requests/block_table.hpp"

#include <utility>

namespace quarry::detail {

BlockRecord& BlockTable::find_or_add(void* pointer) {
  if (counts_by_hash_ == nullptr) counts_by_hash_ = std::make_unique<Counts>();
  const auto [place, is_new] = records_.try_emplace(pointer, BlockRecord{.pointer = pointer});
  if (is_new) publish_change(pointer, 1);
  return place->second;
}

// Only the holder of the lock writes the counts, so they need no atomic addition.
void BlockTable::publish_change(const void* pointer, int added_records) noexcept {
  auto& count = (*counts_by_hash_)[hash_of(pointer)];
  count.store(count.load(std::memory_order_relaxed) + added_records, std::memory_order_relaxed);
  size_.store(records_.size(), std::memory_order_release);
}

std::optional<BlockRecord> BlockTable::find(const void* pointer) const {
  if (!may_have(pointer)) return std::nullopt;
  const BiasedLock::Guard guard(lock_);
  const auto found = records_.find(pointer);
  return found != records_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<BlockRecord> BlockTable::remove(const void* pointer) noexcept {
  if (!may_have(pointer)) return std::nullopt;
  const BiasedLock::Guard guard(lock_);
  auto node = records_.extract(pointer);
  if (node.empty()) return std::nullopt;
  publish_change(pointer, -1);
  return std::move(node.mapped());
}

std::vector<BlockRecord> BlockTable::records() const {
  const BiasedLock::Guard guard(lock_);
  std::vector<BlockRecord> all;
  all.reserve(records_.size());
  for (const auto& [pointer, record] : records_) all.push_back(record);
  return all;
}

}  // namespace quarry::detail
