#include "core/block_table.hpp"

#include <algorithm>

#include "platform/stream_state.hpp"

namespace quarry::detail {

BlockRecord& BlockTable::find_or_add(const BlockRecord& record) {
  const auto [place, is_new] = records_.try_emplace(record.pointer, record);
  if (is_new) {
    ++counts_by_hash_[hash_of(record.pointer)];
    ++size_;
  }
  return place->second;
}

void BlockTable::add(const BlockRecord& record) {
  const std::scoped_lock lock(mutex_);
  find_or_add(record) = record;
}

void BlockTable::add_stream(void* pointer, const Stream& stream) {
  const std::scoped_lock lock(mutex_);
  std::vector<Stream>& streams = find_or_add({.pointer = pointer}).other_streams;
  const auto is_same = [&](const Stream& other) {
    return StreamAccess::state(other) == StreamAccess::state(stream);
  };
  if (std::ranges::none_of(streams, is_same)) streams.push_back(stream);
}

bool BlockTable::has(const void* pointer) const {
  const std::scoped_lock lock(mutex_);
  return records_.contains(pointer);
}

std::optional<BlockRecord> BlockTable::remove(const void* pointer) noexcept {
  if (!may_have(pointer)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  auto node = records_.extract(pointer);
  if (node.empty()) return std::nullopt;
  --counts_by_hash_[hash_of(pointer)];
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
