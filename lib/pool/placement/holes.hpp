#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "pool/placement/heap.hpp"

namespace quarry::detail {

/// Unbacked addresses, and the holes that end and start at them.
struct Site {
  std::uintptr_t whole_gap_start = 0;
  Range gap{};  ///< The part of the gap to use. Empty if there is no site.
  Range left{};
  Range right{};
  std::size_t missing = 0;  ///< What must be backed, from the side of a hole that is not empty.

  /// The part of the gap that `bytes` of chunks go into.
  [[nodiscard]] Range place(std::size_t bytes) const noexcept {
    return {right.empty() ? gap.start : gap.end() - bytes, bytes};
  }

  /// The hole that there is once `added` is backed.
  [[nodiscard]] Range hole_around(Range added) const noexcept {
    return {added.start - left.size, left.size + added.size + right.size};
  }
};

/// The free ranges of several heaps, seen as if they were joined. So a block can lie across heaps,
/// and the rest of each range stays where it is: idle memory does not become a busy stream's.
///
/// It is good until one of the heaps changes. It sees a range of less than a page only beside one
/// of the `edges`, or beside a chunk that it would join if that changed its class.
class Holes {
 public:
  /// Holes for a block of `size_class`, which is allocated from `target`.
  Holes(AddressMap& addresses, Heap& target, unsigned size_class) noexcept
      : addresses_(addresses), target_(target), size_class_(size_class) {}

  /// Which whole chunks of other classes and arenas to use.
  struct Foreign {
    std::size_t largest_chunk;
    std::size_t least_owned;  ///< The bytes that their owner must have.
  };
  static constexpr Foreign no_foreign{0, FreeSet::all};

  void add(Heap& heap, const Foreign& foreign);

  /// Call it after adding the heaps, and before the rest.
  void join(std::span<const std::uintptr_t> edges = {});

  /// By address.
  [[nodiscard]] std::span<const Range> all() const noexcept { return holes_; }

  /// The hole that has `address`, or an empty one.
  [[nodiscard]] Range around(std::uintptr_t address) const noexcept;

  /// Takes a block from the smallest hole that fits, and returns its start; or 0.
  [[nodiscard]] std::uintptr_t take_best_fit(std::size_t size) noexcept;

  /// Where the least new memory makes a hole of `size` bytes. Among equal sites it takes a gap of
  /// up to `small_gap`, then one that starts at any of `ends`. Failing that, it keeps well away
  /// from other chunks, so that both have room to grow.
  [[nodiscard]] Site best_site(std::size_t size, std::size_t small_gap,
                               std::span<const std::uintptr_t> ends) const;

  /// Whole chunks that fit into the site's gap, as many as back what is missing there.
  [[nodiscard]] ChunkList chunks_to_move(const Site& site) const;

  /// Removes `parts` of holes from their heaps, and gives their chunks to the block's class. No two
  /// may lie in one chunk of another class. It may change their order.
  void take(std::span<Range> parts) noexcept;
  void take(Range part) noexcept { take(std::span(&part, 1)); }

 private:
  /// What a block can use of one free range.
  struct Piece {
    Range usable;
    std::uintptr_t range_start;
    FreeSet* set;
    bool is_foreign;  ///< Whether its chunks have another owner.
  };

  void add_beside(std::uintptr_t address);

  AddressMap& addresses_;
  Heap& target_;
  const unsigned size_class_;
  std::vector<FreeSet*> own_sets_;  // Those of the block's class and arena.
  std::vector<Piece> pieces_;
  std::vector<Range> holes_;
};

}  // namespace quarry::detail
