#include "core/block_table.hpp"

#include <utility>

namespace quarry::detail {

BlockRecord& BlockTable::find_or_add(void* pointer) {
  if (counts_by_hash_ == nullptr) counts_by_hash_ = std::make_unique<Counts>();
  const auto [place, is_new] = records_.try_emplace(pointer, BlockRecord{.pointer = pointer});
  if (is_new) {
    ++(*counts_by_hash_)[hash_of(pointer)];
    ++size_;
  }
  return place->second;
}

std::optional<BlockRecord> BlockTable::find(const void* pointer) const {
  if (!may_have(pointer)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto found = records_.find(pointer);
  return found != records_.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<BlockRecord> BlockTable::remove(const void* pointer) noexcept {
  if (!may_have(pointer)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  auto node = records_.extract(pointer);
  if (node.empty()) return std::nullopt;
  --(*counts_by_hash_)[hash_of(pointer)];
  --size_;
  return std::move(node.mapped());
}

std::vector<BlockRecord> BlockTable::records() const {
  const std::scoped_lock lock(mutex_);
  std::vector<BlockRecord> all;
  all.reserve(records_.size());
  for (const auto& [pointer, record] : records_) all.push_back(record);
  return all;
}

}  // namespace quarry::detail
