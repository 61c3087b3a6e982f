#include "pool/placement/heap.hpp"

#include <algorithm>
#include <functional>

namespace quarry::detail {

void Heap::empty_stacks() noexcept {
  for (; used_stacks_ != 0; used_stacks_ &= used_stacks_ - 1) {
    const std::size_t index = std::countr_zero(used_stacks_);
    for (Stack& stack = stacks_[index]; stack.count != 0;) {
      put({stack.starts[--stack.count], (index + 1) * granule});
    }
  }
}

std::size_t Heap::move_without_gaps(Heap& other) noexcept {
  constexpr std::size_t batch = 64;  // They move in 3 µs.
  std::size_t moved = 0;
  for (unsigned each = 0; each < class_count; ++each) {
    moved += sets_[each].move_to(other.sets_[each], each == 0 ? addresses_.page() : 0, batch);
  }
  return moved;
}

std::size_t Heap::move_all_to(Heap& other) noexcept {
  std::size_t moved = 0;
  for (unsigned each = 0; each < class_count; ++each)
    moved += sets_[each].move_all_to(other.sets_[each]);
  return moved;
}

std::size_t Heap::move_beside(std::span<const Range> kept, Gaps gaps, Heap& other) {
  std::size_t moved = 0;
  for (unsigned each = 0; each < class_count; ++each) {
    const std::size_t least = each == 0 && gaps == Gaps::left ? addresses_.page() : 0;
    moved += sets_[each].move_beside(kept, other.sets_[each], least);
  }
  return moved;
}

std::vector<Range> Heap::ranges() const {
  std::vector<Range> all;
  for (const FreeSet& set : sets_) set.for_each(0, [&](Range range) { all.push_back(range); });
  return all;
}

std::vector<Range> Heap::ranges_with_chunks(unsigned size_class, std::size_t least) {
  const auto have_a_chunk = [&](Range range) { return !addresses_.whole_chunks(range).empty(); };
  return sets_[size_class].ranges_that(have_a_chunk, std::max(least, addresses_.page()));
}

std::size_t Heap::chunk_bytes() {
  std::size_t bytes = 0;
  for (unsigned each = 0; each < class_count; ++each) {
    for (const Range range : ranges_with_chunks(each)) bytes += addresses_.whole_chunks(range).size;
  }
  return bytes;
}

bool Heap::has_more_than_gaps() const noexcept {
  return sets_[0].largest() >= addresses_.page() ||
         !std::all_of(sets_.begin() + 1, sets_.end(), std::mem_fn(&FreeSet::empty));
}

bool Heap::empty() const noexcept { return std::ranges::all_of(sets_, &FreeSet::empty); }

bool Heap::valid() const { return std::ranges::all_of(sets_, &FreeSet::valid); }

}  // namespace quarry::detail
