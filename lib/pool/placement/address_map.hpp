#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "pool/placement/free_set.hpp"
#include "pool/placement/policy.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// A piece of physical memory, as the device names it.
struct Chunk {
  std::size_t size;
  std::uint64_t handle;
};

/// Chunks by their home address.
using Chunks = std::map<std::uintptr_t, Chunk>;

/// The new home address of each chunk that moves, by its old one.
using NewHomes = std::map<std::uintptr_t, std::uintptr_t>;

/// The pool's home addresses: which have a chunk behind them, and of which size class.
class AddressMap {
 public:
  /// What `class_at` says of an address that is not a home address.
  static constexpr unsigned in_alias = class_count;

  /// Every chunk's size is a multiple of `page`, a power of two.
  AddressMap(std::size_t page, NodeStore& store) noexcept
      : page_shift_(std::countr_zero(page)), unbacked_(store) {}

  /// The class of the chunk under a live block. It needs no lock.
  [[nodiscard]] unsigned class_at(std::uintptr_t address) const noexcept {
    const std::uint8_t* entry = entry_for(address);
    return entry != nullptr ? *entry : in_alias;
  }

  [[nodiscard]] std::size_t page() const noexcept { return std::size_t{1} << page_shift_; }
  [[nodiscard]] const Chunks& chunks() const noexcept { return chunks_; }

  /// The addresses that have no chunk.
  [[nodiscard]] const FreeSet& unbacked() const noexcept { return unbacked_; }

  /// Addresses come in regions. Each should be at least as large as all before it.
  struct Region {
    Range range;
    std::unique_ptr<std::uint8_t[]> class_of_page;
  };
  [[nodiscard]] std::span<const Region> regions() const noexcept {
    return {regions_.data(), region_count_.load(std::memory_order_acquire)};
  }
  [[nodiscard]] bool is_full() const noexcept { return region_count_ == regions_.size(); }
  void add_region(Range range);

  /// Unbacked addresses, and the free ranges that end and start at them.
  struct Site {
    std::uintptr_t whole_gap_start = 0;
    Range gap{};  ///< The part of the gap to use. Empty if there is no site.
    std::size_t left = 0;
    std::size_t right = 0;
    std::size_t missing = 0;  ///< What must be backed, from the side of a range that is not 0.

    [[nodiscard]] std::array<Range, 2> sides() const noexcept {
      return {{{gap.start - left, left}, {gap.end(), right}}};
    }

    /// The part of the gap that `bytes` of chunks go into.
    [[nodiscard]] Range place(std::size_t bytes) const noexcept {
      return {right == 0 ? gap.start : gap.end() - bytes, bytes};
    }

    /// The free range that there is once `added` is backed.
    [[nodiscard]] Range hole_around(Range added) const noexcept {
      return {added.start - left, left + added.size + right};
    }

    /// Takes the two sides out of `free`, so that no other stream takes them while chunks are being
    /// mapped. They go back unless the result is committed.
    [[nodiscard]] auto remove_sides_from(FreeSet& free) const noexcept {
      for (const Range side : sides()) {
        if (!side.empty()) free.carve(side.start, side);
      }
      return Rollback([this, &free] {
        for (const Range side : sides()) {
          if (!side.empty()) free.put(side);
        }
      });
    }
  };

  /// Where the least new memory makes a hole of `size` bytes with the ranges of `free`. Among equal
  /// sites it takes a gap of up to `small_gap`, then one that starts at any of `ends`. Failing
  /// that, it keeps well away from other chunks, so that both have room to grow.
  [[nodiscard]] Site site_for(std::size_t size, const FreeSet& free, std::size_t small_gap,
                              std::span<const std::uintptr_t> ends) const;

  /// The site right after `free`, for a hole of `size` bytes that starts with that range.
  [[nodiscard]] Site site_after(Range free, std::size_t size) const noexcept;

  /// Records `added`, which fill `range` of the site, and empties it.
  void add_chunks(Chunks& added, const Site& site, Range range, unsigned size_class) noexcept;

  /// Gives chunks new homes, which fill `range` of the site. Their old addresses are not used again
  /// before `mark_unbacked`.
  void move_chunks(const NewHomes& new_homes, const Site& site, Range range,
                   unsigned size_class) noexcept;

  void mark_unbacked(Range range) noexcept { unbacked_.put(range); }

  /// Forgets the chunks that fill `range`, and moves them into `removed`.
  void remove_chunks(Range range, Chunks& removed) noexcept;

  /// The whole chunks from the start of `range` on: all, or as many as hold `most` bytes.
  [[nodiscard]] Range whole_chunks(Range range, std::size_t most = FreeSet::all) const noexcept;

  void set_class(Range chunks, unsigned size_class) noexcept;

 private:
  [[nodiscard]] std::uint8_t* entry_for(std::uintptr_t address) const noexcept {
    for (const auto& [range, classes] : regions()) {
      if (range.contains(address)) return &classes[(address - range.start) >> page_shift_];
    }
    return nullptr;
  }

  const int page_shift_;
  std::atomic<std::size_t> region_count_{0};
  std::array<Region, 32> regions_;
  FreeSet unbacked_;
  Chunks chunks_;
};

}  // namespace quarry::detail
