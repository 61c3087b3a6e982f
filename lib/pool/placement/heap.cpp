#include "pool/placement/heap.hpp"

#include <algorithm>
#include <functional>

#include "pool/placement/chunk_lists.hpp"

namespace quarry::detail {

void Heap::empty_stacks() noexcept {
  for (; used_stacks_ != 0; used_stacks_ &= used_stacks_ - 1) {
    const std::size_t index = std::countr_zero(used_stacks_);
    for (Stack& stack = stacks_[index]; stack.count != 0;) {
      put({stack.starts[--stack.count], (index + 1) * granule});
    }
  }
}

std::size_t Heap::move_useful_to(Heap& other, std::size_t size) noexcept {
  const std::size_t page = addresses_.page();
  const std::size_t count = policy.batch + size / page;
  std::size_t moved = 0;
  for (unsigned each = 0; each < class_count; ++each) {
    if (each == policy.class_of(size)) {
      moved +=
          sets_[each].move_to(other.sets_[each], std::min(size / policy.join_divisor, page), count);
    } else if (size > page) {
      moved += sets_[each].move_to(other.sets_[each], page, count);
    }
  }
  return moved;
}

std::size_t Heap::move_without_gaps(Heap& other) noexcept {
  std::size_t moved = 0;
  for (unsigned each = 0; each < class_count; ++each) {
    moved +=
        sets_[each].move_to(other.sets_[each], each == 0 ? addresses_.page() : 0, policy.batch);
  }
  return moved;
}

std::size_t Heap::move_all_to(Heap& other) noexcept {
  std::size_t moved = 0;
  for (unsigned each = 0; each < class_count; ++each)
    moved += sets_[each].move_all_to(other.sets_[each]);
  return moved;
}

void Heap::convert_chunks(unsigned size_class, std::size_t size) {
  FreeSet& target = sets_[size_class];
  for (unsigned each = 0; each < class_count; ++each) {
    if (each == size_class) continue;
    for (const Range range : sets_[each].ranges(addresses_.page())) {
      const Range chunks = addresses_.whole_chunks(range, size);
      const std::size_t joined =
          target.size_ending_at(chunks.start) + chunks.size + target.size_starting_at(chunks.end());
      if (chunks.empty() || joined < size) continue;
      sets_[each].carve(range.start, chunks);
      addresses_.set_class(chunks, size_class);
      return target.put(chunks);
    }
  }
}

bool Heap::has_more_than_gaps() const noexcept {
  return sets_[0].largest() >= addresses_.page() ||
         !std::all_of(sets_.begin() + 1, sets_.end(), std::mem_fn(&FreeSet::empty));
}

std::vector<Range> Heap::large_ranges() const {
  std::vector<Range> all;
  for (const FreeSet& set : sets_)
    std::ranges::copy(set.ranges(addresses_.page()), std::back_inserter(all));
  std::ranges::sort(all, {}, &Range::start);
  return all;
}

void Heap::carve(std::vector<Range> parts, std::span<const Range> ranges) noexcept {
  // From the last address down, so that each of `ranges` keeps its start.
  std::ranges::sort(parts, std::greater(), &Range::start);
  for (const Range part : parts) {
    sets_[addresses_.class_at(part.start)].carve(range_around(ranges, part)->start, part);
  }
}

bool Heap::empty() const noexcept { return std::ranges::all_of(sets_, &FreeSet::empty); }

bool Heap::valid() const { return std::ranges::all_of(sets_, &FreeSet::valid); }

}  // namespace quarry::detail
