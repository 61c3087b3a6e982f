#pragma once

#include <array>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "pool/placement/address_map.hpp"

namespace quarry::detail {

/// Whether to take the gaps between a stream's small blocks too.
enum class Gaps : bool { left, taken };

/// Free memory of one arena that is all equally safe to use: one stream's, say.
///
/// It has a `FreeSet` for each size class. The smallest blocks are first kept on a short stack for
/// each size, which skips splitting and joining.
class Heap {
 public:
  Heap(const AddressMap& addresses, NodeStore& store, unsigned arena) noexcept
      : first_owner_(arena * class_count),
        addresses_(addresses),
        sets_{FreeSet(store), FreeSet(store), FreeSet(store)} {}

  /// The start of a block of `size` bytes, in constant time; 0 if none is found that quickly.
  [[nodiscard, gnu::always_inline]] std::uintptr_t take(std::size_t size) noexcept {
    if (size <= largest_stacked) {
      Stack& stack = stacks_[size / granule - 1];
      if (stack.count != 0) return stack.starts[--stack.count];
    }
    if (fills_holes && size > policy.largest_block[0] && size <= policy.largest_block[1])
        [[unlikely]] {
      if (const std::uintptr_t start = take_between_large_blocks(size)) return start;
    }
    return sets_[addresses_.class_of(size)].take(size);
  }

  /// The same, but the start is an even number of granules.
  [[nodiscard]] std::uintptr_t take_even(std::size_t size) noexcept {
    const std::uintptr_t start = take(size);
    if (start % (2 * granule) == 0) return start;
    put({start, size});
    const std::uintptr_t padded = sets_[addresses_.class_of(size)].take(size + granule);
    if (padded != 0) put(odd_granule_of({padded, size + granule}));
    return round_up(padded, 2 * granule);
  }

  /// Takes a block from this heap or any other. False if it lies in an alias or another arena.
  [[nodiscard]] bool put_block(Range block) noexcept {
    const unsigned size_class = class_at(block.start);
    if (size_class >= class_count) return false;
    if (block.size <= largest_stacked) {
      Stack& stack = stacks_[block.size / granule - 1];
      if (stack.count != stack.starts.size()) {
        stack.starts[stack.count++] = block.start;
        used_stacks_ |= std::uint64_t{1} << (block.size / granule - 1);
        return true;
      }
    }
    sets_[size_class].put(block);
    return true;
  }

  /// Takes a range of home addresses, and joins it to its neighbours at once.
  void put(Range range) noexcept {
    assert(class_at(range.start) < class_count &&
           class_at(range.start) == class_at(range.end() - 1));
    sets_[class_at(range.start)].put(range);
  }

  /// The owner of the chunks under a class's ranges.
  [[nodiscard]] Owner owner_of(unsigned size_class) const noexcept {
    return first_owner_ + size_class;
  }

  [[nodiscard]] FreeSet& of_class(unsigned size_class) noexcept { return sets_[size_class]; }

  /// Moves the stacked blocks into the sets. The methods below see only the sets.
  void empty_stacks() noexcept;

  /// Moves a batch of each class's largest ranges, but no gap. A gap is a range of the first class
  /// that is too small to hold a chunk. There can be millions.
  std::size_t move_without_gaps(Heap& other) noexcept;

  /// Moves every range into `other`.
  std::size_t move_all_to(Heap& other) noexcept;

  /// As `FreeSet::move_beside`.
  std::size_t move_beside(std::span<const Range> kept, Gaps gaps, Heap& other);

  /// Those of all classes.
  [[nodiscard]] std::vector<Range> ranges() const;

  /// The ranges of a class, of about `least` bytes or more, that a whole chunk lies in.
  [[nodiscard]] std::vector<Range> ranges_with_chunks(unsigned size_class, std::size_t least = 0);

  /// The size of the chunks that lie wholly in its ranges.
  [[nodiscard]] std::size_t chunk_bytes();

  [[nodiscard]] bool has_more_than_gaps() const noexcept;
  [[nodiscard]] bool empty() const noexcept;
  [[nodiscard]] bool valid() const;

  /// Whether medium blocks go into the short holes between large ones. That lets programs
  /// run under a tighter limit. Elsewhere it saves nothing, and a loop would take longer to settle
  /// on a layout.
  bool fills_holes = false;

  /// For each class, where the chunks end that were last added for this heap.
  std::array<std::uintptr_t, class_count> growth_ends{};

 private:
  static constexpr std::size_t largest_stacked = 64 * granule;

  struct Stack {
    std::size_t count = 0;
    std::array<std::uintptr_t, 7> starts{};  // A stack fills one cache line.
  };

  /// From a hole that is too short for a large chunk. That would lie idle, and its chunks are
  /// pinned already. The rest of the newest chunk is left out: blocks that went there would take
  /// turns with large ones, and pin all their chunks in the end.
  [[nodiscard, gnu::noinline]] std::uintptr_t take_between_large_blocks(std::size_t size) noexcept {
    return sets_[large_class].take_if(size, [&](Range hole) {
      return hole.size < policy.least_large_chunk && hole.end() != growth_ends[large_class];
    });
  }

  [[nodiscard]] unsigned class_at(std::uintptr_t address) const noexcept {
    return addresses_.owner_at(address) - first_owner_;
  }

  std::uint64_t used_stacks_ = 0;
  const Owner first_owner_;
  const AddressMap& addresses_;
  alignas(64) std::array<Stack, largest_stacked / granule> stacks_{};
  std::array<FreeSet, class_count> sets_;
};

}  // namespace quarry::detail
