#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "pool/placement/free_set.hpp"
#include "pool/placement/policy.hpp"

namespace quarry::detail {

/// Where a chunk's memory is.
enum class Place : std::uint8_t {
  device,
  spilled,    ///< On the host, since the device was full.
  offloaded,  ///< On the host, at the program's wish.
  nowhere,    ///< It is asleep: it keeps its addresses, but nothing is mapped there.
};

/// A piece of physical memory.
struct Chunk {
  /// Whether another process or a network card may have it, which would not follow it in a move.
  [[nodiscard]] bool is_known_outside() const noexcept { return is_registered || !lent.expired(); }

  /// The addresses by which heaps know it. They start at 0 once it has left the pool.
  Range home;
  std::uint64_t handle = 0;                       ///< As the device names it.
  std::vector<std::uintptr_t> other_addresses{};  ///< Where else it is mapped.
  Place place = Place::device;
  bool is_exportable = false;
  bool is_segment = false;     ///< On the device, PyTorch's own allocator counts it for the pool.
  bool is_registered = false;  ///< With a library, for good.
  std::weak_ptr<void> lent{};  ///< It lasts while other processes may open the chunk.
};

using ChunkList = std::vector<std::shared_ptr<Chunk>>;

/// Chunks by their home address.
using Chunks = std::map<std::uintptr_t, std::shared_ptr<Chunk>>;

[[nodiscard]] std::size_t total_size(const ChunkList& chunks) noexcept;

/// Whose blocks a chunk holds: the number of an arena times `class_count`, plus a size class.
using Owner = unsigned;

/// The pool's home addresses: which have a chunk behind them, and who owns it.
class AddressMap {
 public:
  /// What `owner_at` says of an address that is not a home address.
  static constexpr Owner in_alias = 1023;

  /// Every chunk's size is a multiple of `page`, a power of two.
  AddressMap(std::size_t page, NodeStore& store) noexcept
      : page_shift_(std::countr_zero(page)), unbacked_(store) {}

  /// The owner of the chunk under a live block. It needs no lock.
  [[nodiscard]] Owner owner_at(std::uintptr_t address) const noexcept {
    const std::uint16_t* entry = entry_for(address, &Region::owner_of_page);
    return entry != nullptr ? *entry : in_alias;
  }

  /// The whole chunks under `homes`. It needs no lock if no other thread can move those meanwhile.
  [[nodiscard]] Range chunks_around(Range homes) const noexcept;

  /// The class that a new block of `size` bytes goes into. It needs no lock.
  [[nodiscard]] unsigned class_of(std::size_t size) const noexcept {
    return (size > policy.largest_block[0] ? 1 : 0) +
           (size > largest_medium_.load(std::memory_order_relaxed) ? 1 : 0);
  }

  [[nodiscard]] std::size_t largest_block(unsigned size_class) const noexcept {
    return size_class == 0 ? policy.largest_block[0] : largest_medium_.load();
  }

  /// Whether blocks of up to the least large chunk count as medium ones. That keeps them off the
  /// largest chunks, but also out of the holes there, which costs most programs 6% more memory.
  void widen_medium_class(bool is_wide) noexcept {
    largest_medium_ = is_wide ? policy.least_large_chunk : policy.largest_block[1];
  }

  [[nodiscard]] std::size_t page() const noexcept { return std::size_t{1} << page_shift_; }
  [[nodiscard]] const Chunks& chunks() const noexcept { return chunks_; }
  [[nodiscard]] std::size_t bytes_of(Owner owner) const noexcept { return owned_bytes_[owner]; }

  /// The addresses that have no chunk.
  [[nodiscard]] const FreeSet& unbacked() const noexcept { return unbacked_; }

  /// How many pages its chunk has on each side of a page, as far as these can count.
  struct Neighbours {
    std::uint16_t before;
    std::uint16_t after;
  };

  /// Addresses come in regions. Each should be at least as large as all before it.
  struct Region {
    Range range;
    std::unique_ptr<std::uint16_t[]> owner_of_page;
    std::unique_ptr<Neighbours[]> neighbours_of_page;
  };
  [[nodiscard]] std::span<const Region> regions() const noexcept {
    return {regions_.data(), region_count_.load(std::memory_order_acquire)};
  }
  [[nodiscard]] bool is_full() const noexcept { return region_count_ == regions_.size(); }
  void add_region(Range range);

  /// Records `added`, which lie end to end in the unbacked gap that starts at `gap`, and empties
  /// it.
  void add_chunks(Chunks& added, std::uintptr_t gap, Owner owner) noexcept;

  /// Forgets a chunk's home. Those addresses are not used again before `mark_unbacked`.
  void remove_chunk(const Chunk& chunk) noexcept;

  void mark_unbacked(Range range) noexcept { unbacked_.put(range); }

  /// Gives whole chunks, which have one owner now, to another.
  void set_owner(Range chunks, Owner owner) noexcept;

  /// The chunk whose home has `address`.
  [[nodiscard]] const std::shared_ptr<Chunk>& chunk_at(std::uintptr_t address) const noexcept {
    return std::prev(chunks_.upper_bound(address))->second;
  }

  /// The homes of the chunks that lie wholly in `range`.
  [[nodiscard]] Range whole_chunks(Range range) const noexcept;

  /// As many of those as hold `bytes`, or else all.
  [[nodiscard]] Range first_chunks(Range range, std::size_t bytes) const noexcept;

  /// Calls `visit` with each chunk under a part of `range`.
  template <class Visit>
  void for_each_chunk(Range range, const Visit& visit) const {
    if (range.empty()) return;
    auto next = std::prev(chunks_.upper_bound(range.start));
    for (; next != chunks_.end() && next->first < range.end(); ++next) visit(next->second);
  }

 private:
  /// A page's entry in one of its region's tables. Null if the address is in no region.
  template <class Entry>
  [[nodiscard]] Entry* entry_for(std::uintptr_t address,
                                 std::unique_ptr<Entry[]> Region::* table) const noexcept {
    for (const Region& region : regions()) {
      if (region.range.contains(address))
        return &(region.*table)[(address - region.range.start) >> page_shift_];
    }
    return nullptr;
  }

  [[nodiscard]] Neighbours* neighbours_at(std::uintptr_t home_address) const noexcept {
    return entry_for(home_address, &Region::neighbours_of_page);
  }

  void write_owner(Range chunks, Owner owner) noexcept;

  const int page_shift_;
  std::atomic<std::size_t> largest_medium_{policy.largest_block[1]};
  std::atomic<std::size_t> region_count_{0};
  std::array<Region, 32> regions_;
  FreeSet unbacked_;
  Chunks chunks_;
  std::array<std::size_t, in_alias> owned_bytes_{};
};

}  // namespace quarry::detail
