#pragma once

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <map>
#include <utility>

namespace quarry::torch {

/// Describes what Quarry has reserved on one GPU as PyTorch's segments, for snapshots and their
/// history. A segment is a run of pages that tensors lie in, or have lain in. The rest of the
/// reserved memory, such as CuPy's, is one more segment at address 0. It is not thread-safe.
class Segments {
 public:
  using Sizes = std::map<std::size_t, std::size_t>;  ///< By address.

  /// For an address and a size: 1 if that segment is new, -1 if it is gone, and otherwise 0.
  using Changes = std::map<std::pair<std::size_t, std::size_t>, int>;

  void add_block(std::size_t address, std::size_t size) {
    blocks_[address] = size;
    const auto first = first_past(address);
    if (first != segments_.end() && first->first <= address && end_of(*first) >= address + size) {
      return;
    }
    cover(round_down(address, page), round_up(address + size, page));
  }

  void remove_block(std::size_t address) { blocks_.erase(address); }

  /// Makes the segments add up to `reserved`, and returns all that has changed since the last call.
  Changes fit(std::size_t reserved) {
    if (const auto rest = segments_.find(0); rest != segments_.end()) remove(rest);
    // Whole pages are too much where the allocator's own blocks are smaller than one.
    for (const std::size_t unit : {page, std::size_t{1}}) {
      for (auto next = segments_.begin(); next != segments_.end() && listed_ > reserved;) {
        shrink(next++, unit);
      }
    }
    if (listed_ < reserved) add(0, reserved - listed_);
    return std::exchange(changes_, {});
  }

  [[nodiscard]] const Sizes& sizes() const noexcept { return segments_; }

 private:
  static constexpr std::size_t page = std::size_t{2} << 20U;

  static std::size_t end_of(const Sizes::value_type& range) { return range.first + range.second; }
  static std::size_t round_down(std::size_t at, std::size_t unit) { return at - at % unit; }

  static std::size_t round_up(std::size_t at, std::size_t unit) {
    return round_down(at + unit - 1, unit);
  }

  /// The first segment that ends past `address`. The one at address 0 has no place, and is left
  /// out.
  Sizes::iterator first_past(std::size_t address) {
    const auto next = segments_.upper_bound(address);
    if (next == segments_.begin()) return next;
    const auto before = std::prev(next);
    return before->first != 0 && end_of(*before) > address ? before : next;
  }

  /// Adds a segment, which takes in those that it overlaps.
  void cover(std::size_t start, std::size_t end) {
    for (auto next = first_past(start); next != segments_.end() && next->first < end;) {
      start = std::min(start, next->first);
      end = std::max(end, end_of(*next));
      remove(next++);
    }
    add(start, end - start);
  }

  /// Leaves of a segment only the units that its live blocks lie in.
  void shrink(Sizes::iterator segment, std::size_t unit) {
    const std::size_t start = segment->first;
    const std::size_t end = end_of(*segment);
    remove(segment);
    for (auto block = blocks_.lower_bound(start); block != blocks_.end() && block->first < end;
         ++block) {
      cover(std::max(start, round_down(block->first, unit)),
            std::min(end, round_up(end_of(*block), unit)));
    }
  }

  void add(std::size_t address, std::size_t size) {
    segments_.emplace(address, size);
    listed_ += size;
    ++changes_[{address, size}];
  }

  void remove(Sizes::iterator segment) {
    listed_ -= segment->second;
    --changes_[*segment];
    segments_.erase(segment);
  }

  Sizes blocks_;
  Sizes segments_;
  std::size_t listed_ = 0;  // The segments' bytes.
  Changes changes_;
};

}  // namespace quarry::torch
