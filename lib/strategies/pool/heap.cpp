#include "strategies/pool/heap.hpp"

#include <algorithm>

namespace quarry::detail {

void Heap::tidy() noexcept {
  std::size_t size = 0;
  for (Stack& stack : stacks_) {
    size += granule;
    while (stack.count != 0) small_.put({stack.starts[--stack.count], size});
  }
  small_.move_to(large_, deserted);
}

std::uintptr_t Heap::draw_alike(Heap& source, std::size_t size) noexcept {
  if (&source == this) tidy();
  if (size <= largest_small) return take_from_slab(source.small_.cut(size, slab), size);

  if (&source == this) return large_.cut(size, size).start;

  const Range found = source.large_.cut(size, std::max(size, run));
  if (found.empty()) return 0;
  // Start in the hole of this heap's that leads up to it, as a single heap would have.
  const Range lead = large_.cut_tail(found.start, size);
  const Range rest{found.start + size - lead.size, found.size + lead.size - size};
  if (!rest.empty()) (found.size > size ? large_ : source.large_).put(rest);
  return found.start - lead.size;
}

std::uintptr_t Heap::draw(Heap& source, std::size_t size) noexcept {
  const std::uintptr_t start = draw_alike(source, size);
  if (start != 0 || size > largest_small) return start;
  return take_from_slab(source.large_.cut(size, run), size);
}

std::uintptr_t Heap::take_from_slab(Range range, std::size_t size) noexcept {
  if (range.size > size) small_.put({range.start + size, range.size - size});
  return range.start;
}

bool Heap::has_spare() noexcept {
  tidy();
  return !large_.empty() || small_.has_range_of(slab);
}

void Heap::move_spare_to(Heap& other) noexcept {
  tidy();
  large_.move_to(other.large_);
  small_.move_to(other.small_, slab);
  other.small_.move_to(other.large_, deserted);
}

void Heap::move_all_to(Heap& other) noexcept {
  tidy();
  small_.move_to(other.small_);
  move_spare_to(other);
}

void Heap::merge() noexcept {
  tidy();
  small_.move_to(large_);
}

std::size_t Heap::bytes() const noexcept {
  std::size_t total = small_.bytes() + large_.bytes();
  std::size_t size = 0;
  for (const Stack& stack : stacks_) total += stack.count * (size += granule);
  return total;
}

}  // namespace quarry::detail
