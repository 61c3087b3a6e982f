#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "strategies/pool/free_set.hpp"

namespace quarry::detail {

/// Free memory that is all equally safe to use: one stream's, say, or all that is idle.
///
/// Small blocks come from slabs of their own, so that one which lives long does not split a large
/// hole. The smallest are recycled through a short stack for each size, without coalescing.
class Heap {
 public:
  static constexpr std::size_t largest_stacked = std::size_t{16} << 10U;
  static constexpr std::size_t largest_small = std::size_t{256} << 10U;

  /// Streams pass memory for small blocks to each other in slabs, and take it from the large blocks
  /// in runs. An empty run stays where it is, since the next might split a large hole, unless it
  /// has joined another.
  static constexpr std::size_t slab = std::size_t{1} << 20U;
  static constexpr std::size_t run = 8 * slab;
  static constexpr std::size_t deserted = 2 * run;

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

  /// Finds a block of `size` bytes among the memory for blocks of its kind in `source`, which may
  /// be this heap. Up to a slab comes here with a small one and up to a run with a large one, so
  /// that streams do not come back for each block, nor interleave theirs. Returns 0 if there is
  /// none.
  [[nodiscard]] std::uintptr_t draw_alike(Heap& source, std::size_t size) noexcept;

  /// The same, but may set up to a run of the large blocks' memory aside for small ones.
  [[nodiscard]] std::uintptr_t draw(Heap& source, std::size_t size) noexcept;

  /// Moves all but the gaps between small blocks into `other`.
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

  /// Empties the stacks, and hands deserted runs of slabs back to the large ranges.
  void tidy() noexcept;
  std::uintptr_t take_from_slab(Range range, std::size_t size) noexcept;

  std::array<Stack, largest_stacked / granule> stacks_{};
  FreeSet small_;
  FreeSet large_;
};

}  // namespace quarry::detail
