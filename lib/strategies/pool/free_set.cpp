#include "strategies/pool/free_set.hpp"

#include <algorithm>

namespace quarry::detail {

void FreeSet::add_spare_nodes() noexcept {
  for (Node& node : store_.take_batch()) {
    recycle(&node);
    ++nodes_;
  }
  by_start_.reserve(nodes_);
  by_end_.reserve(nodes_);
}

Range FreeSet::extract(Node* node) noexcept {
  if (node == nullptr) return {};
  bins_.remove(node);
  by_start_.remove(node);
  by_end_.remove(node);
  recycle(node);
  bytes_ -= size_of(node);
  return {node->start, size_of(node)};
}

Range FreeSet::cut(std::size_t least, std::size_t most) noexcept {
  Node* node = bins_.first_from(SizeBins::bin_of(least));
  while (node != nullptr && size_of(node) < least) node = after(node);
  const Range range = extract(node);
  if (range.size <= most) return range;
  put({range.start + most, range.size - most});
  return {range.start, most};
}

Range FreeSet::cut_tail(std::uintptr_t address, std::size_t most) noexcept {
  const Range range = extract(by_end_.find(address));
  if (range.size <= most) return range;
  put({range.start, range.size - most});
  return {address - most, most};
}

Node* FreeSet::around(Range part) const noexcept {
  Node* node = bins_.first_from(SizeBins::bin_of(part.size));
  while (node != nullptr && (part.start < node->start || node->end < part.end()))
    node = after(node);
  return node;
}

void FreeSet::carve(Range part) noexcept {
  const Range whole = extract(around(part));
  if (whole.start < part.start) put({whole.start, part.start - whole.start});
  if (part.end() < whole.end()) put({part.end(), whole.end() - part.end()});
}

std::size_t FreeSet::size_starting_at(std::uintptr_t address) const noexcept {
  return size_of(by_start_.find(address));
}

std::size_t FreeSet::size_ending_at(std::uintptr_t address) const noexcept {
  return size_of(by_end_.find(address));
}

void FreeSet::move_to(FreeSet& other, std::size_t min_size) noexcept {
  while (Node* node = bins_.first_from(SizeBins::bin_of(min_size))) other.put(extract(node));
}

std::vector<Range> FreeSet::ranges(std::size_t min_size) const {
  std::vector<Range> found;
  const Node* node = bins_.first_from(SizeBins::bin_of(min_size));
  for (; node != nullptr; node = after(node)) found.push_back({node->start, size_of(node)});
  return found;
}

bool FreeSet::valid() const {
  std::vector<Range> all = ranges();
  std::ranges::sort(all, {}, &Range::start);
  std::size_t total = 0;
  std::uintptr_t previous_end = 0;
  for (const Range& range : all) {
    const Node* node = by_start_.find(range.start);
    if (range.start <= previous_end || node == nullptr || node != by_end_.find(range.end()) ||
        node->bin != SizeBins::bin_of(range.size) || *node->link_in_bin != node) {
      return false;
    }
    total += range.size;
    previous_end = range.end();
  }
  return total == bytes_;
}

}  // namespace quarry::detail
