#include "pool/heap.hpp"

namespace quarry::detail {

void Heap::tidy() noexcept {
  std::size_t size = 0;
  for (Stack& stack : stacks_) {
    size += granule;
    while (stack.count != 0) small_.put({stack.starts[--stack.count], size});
  }
  small_.move_to(large_, slab);
}

std::uintptr_t Heap::draw(Heap& source, std::size_t size) noexcept {
  if (&source == this) tidy();
  if (size > largest_small) return source.large_.cut(size, size).start;

  Range range = source.small_.cut(size, slab);
  if (range.empty()) range = source.large_.cut(slab, slab);
  if (range.empty()) range = source.large_.cut(size, slab);
  if (range.size > size) small_.put({range.start + size, range.size - size});
  return range.start;
}

bool Heap::has_spare() noexcept {
  tidy();
  return !large_.empty();
}

void Heap::move_spare_to(Heap& other) noexcept {
  tidy();
  large_.move_to(other.large_);
}

void Heap::move_all_to(Heap& other) noexcept {
  move_spare_to(other);
  small_.move_to(other.small_);
  other.small_.move_to(other.large_, slab);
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
