#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "pool/free_set.hpp"

namespace quarry::detail {

/// Free memory that is all equally safe to use: one stream's, say, or all that is idle.
///
/// Small blocks come from slabs of their own, so that one which lives long does not split a large
/// hole. The smallest are recycled through a short stack for each size, without coalescing.
class Heap {
 public:
  static constexpr std::size_t largest_stacked = std::size_t{16} << 10U;
  static constexpr std::size_t largest_small = std::size_t{256} << 10U;
  static constexpr std::size_t slab = std::size_t{1} << 20U;

  explicit Heap(NodeStore& store) noexcept : small_(store), large_(store) {}

  /// The start of a block of `size` bytes, in constant time; 0 if none is at hand.
  [[nodiscard]] std::uintptr_t take(std::size_t size) noexcept {
    if (size <= largest_stacked) {
      Stack& stack = stack_for(size);
      if (stack.count != 0) return stack.starts[--stack.count];
    }
    return set_for(size).take(size);
  }

  /// Takes back a block, from this heap or any other.
  void put(Range block) noexcept {
    if (block.size <= largest_stacked) {
      Stack& stack = stack_for(block.size);
      if (stack.count != stack.starts.size()) {
        stack.starts[stack.count++] = block.start;
        return;
      }
    }
    set_for(block.size).put(block);
  }

  /// Finds a block of `size` bytes in `source`, which may be this heap, and moves no more than a
  /// slab here with it. Returns 0 if there is no room.
  [[nodiscard]] std::uintptr_t draw(Heap& source, std::size_t size) noexcept;

  /// Moves what small blocks have no hold on, the large ranges and whole slabs, into `other`.
  void move_spare_to(Heap& other) noexcept;

  /// Moves everything into `other`.
  void move_all_to(Heap& other) noexcept;

  /// Gives up keeping small apart from large, so that all the ranges that touch are joined.
  void merge() noexcept;

  /// The ranges for large blocks, which is where memory enters and leaves.
  [[nodiscard]] FreeSet& large() noexcept { return large_; }

  /// Whether `move_spare_to` would move anything.
  [[nodiscard]] bool has_spare() noexcept;

  [[nodiscard]] std::size_t bytes() const noexcept;
  [[nodiscard]] bool empty() const noexcept { return bytes() == 0; }
  [[nodiscard]] bool valid() const { return small_.valid() && large_.valid(); }

 private:
  struct Stack {
    std::size_t count = 0;
    std::array<std::uintptr_t, 7> starts{};
  };

  Stack& stack_for(std::size_t size) noexcept { return stacks_[size / granule - 1]; }
  FreeSet& set_for(std::size_t size) noexcept { return size <= largest_small ? small_ : large_; }

  /// Empties the stacks, and hands whole slabs back to the large ranges.
  void tidy() noexcept;

  std::array<Stack, largest_stacked / granule> stacks_{};
  FreeSet small_;
  FreeSet large_;
};

}  // namespace quarry::detail
