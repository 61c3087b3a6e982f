#include "core/ledger.hpp"

#include <algorithm>

#include "platform/stream_state.hpp"

namespace quarry::detail {

Entry& Ledger::open(const Entry& entry) {
  const auto [place, is_new] = entries_.try_emplace(entry.pointer, entry);
  if (is_new) {
    ++marks_[mark_of(entry.pointer)];
    ++size_;
  }
  return place->second;
}

void Ledger::add(const Entry& entry) {
  const std::scoped_lock lock(mutex_);
  open(entry) = entry;
}

void Ledger::add_stream(void* pointer, const Stream& stream) {
  const std::scoped_lock lock(mutex_);
  std::vector<Stream>& streams = open({.pointer = pointer}).other_streams;
  const auto is_same = [&](const Stream& other) {
    return StreamAccess::state(other) == StreamAccess::state(stream);
  };
  if (std::ranges::none_of(streams, is_same)) streams.push_back(stream);
}

bool Ledger::has(const void* pointer) const {
  const std::scoped_lock lock(mutex_);
  return entries_.contains(pointer);
}

std::optional<Entry> Ledger::remove(const void* pointer) noexcept {
  if (!may_have(pointer)) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  auto node = entries_.extract(pointer);
  if (node.empty()) return std::nullopt;
  --marks_[mark_of(pointer)];
  --size_;
  return std::move(node.mapped());
}

std::vector<Entry> Ledger::entries() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Entry> all;
  all.reserve(entries_.size());
  for (const auto& [pointer, entry] : entries_) all.push_back(entry);
  return all;
}

}  // namespace quarry::detail
