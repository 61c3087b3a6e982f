#include "requests/block_table.hpp"

namespace quarry::detail {

BlockRecord& BlockTable::add(const BlockRecord& record) {
  if (counts_by_hash_ == nullptr) counts_by_hash_ = std::make_unique<Counts>();
  BlockRecord& added = records_.add(record.pointer, record);
  publish_change(record.pointer, 1);
  return added;
}

void BlockTable::put(const BlockRecord& record) {
  const BiasedLock::Guard guard(lock_);
  BlockRecord* known = records_.find(record.pointer);
  if (known == nullptr) {
    add(record);
  } else {
    *known = record;
  }
}

// Only the holder of the lock writes the counts, so they need no atomic addition.
void BlockTable::publish_change(const void* pointer, int added_records) noexcept {
  auto& count = (*counts_by_hash_)[hash_of(pointer)];
  count.store(count.load(std::memory_order_relaxed) + added_records, std::memory_order_relaxed);
  size_.store(size_ + added_records, std::memory_order_release);
}

std::optional<BlockRecord> BlockTable::find(const void* pointer) const {
  if (!may_have(pointer)) return std::nullopt;
  const BiasedLock::Guard guard(lock_);
  const BlockRecord* found = records_.find(pointer);
  return found != nullptr ? std::optional(*found) : std::nullopt;
}

std::optional<BlockRecord> BlockTable::remove(const void* pointer) noexcept {
  if (!may_have(pointer)) return std::nullopt;
  const BiasedLock::Guard guard(lock_);
  if (records_.find(pointer) == nullptr) return std::nullopt;
  publish_change(pointer, -1);
  return records_.remove(pointer);
}

std::vector<CheckedBlock> BlockTable::possible_leaks() const {
  const BiasedLock::Guard guard(lock_);
  std::vector<CheckedBlock> blocks;
  for (std::size_t index = 0; index < records_.size(); ++index) {
    if (!records_[index].is_frameworks) blocks.push_back(records_[index].for_checker());
  }
  return blocks;
}

}  // namespace quarry::detail
