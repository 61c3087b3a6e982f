#pragma once

#include <array>
#include <cstddef>

#include "pool/handover.hpp"
#include "pool/page_table.hpp"

namespace quarry::detail {

/// Makes holes by putting chunks into unbacked addresses, and takes chunks away. It needs the
/// pool's mutex and its mapping mutex. Its caller decides whether to.
class Growth {
 public:
  Growth(const Epoch& epoch, Device device, PageTable& table, Handover& handover, Arenas& arenas,
         const ReservedCounter& reserved);

  /// Whether the limit and the device are large enough for a `total` of bytes, of which `block` are
  /// in one block. It needs no mutex.
  [[nodiscard]] bool could_hold(std::size_t total, std::size_t block) const noexcept;

  /// The chunks of other classes and arenas that the request may have. It needs only the pool's
  /// mutex.
  [[nodiscard]] Holes::Foreign foreign_chunks_for(const Request& request) const noexcept;

  /// A class that holds fewer bytes is a minor one, which keeps its chunks and its gaps.
  [[nodiscard]] std::size_t least_major_bytes(const Request& request) const noexcept;

  /// Grows by up to `most_added` bytes for the request's block, and returns its start; or 0.
  [[nodiscard]] std::uintptr_t take(Request& request, std::size_t most_added);

  /// The same from nothing but new chunks of up to `chunk_size`, whatever the demand.
  [[nodiscard]] std::uintptr_t take_new(Request& request, Place place, std::size_t chunk_size);

  /// The same from the hole that `fill` makes at `site`.
  [[nodiscard]] std::uintptr_t take_at(Request& request, Holes& holes, const Site& site,
                                       ChunkList moved);

  /// Unmaps a few more unused chunks than the request can add, so that they dwindle with no long
  /// pause. Call it before remapping.
  void unmap_some(Request& request);

  /// As `Handover::holes`, with the foreign chunks that the request may have. It needs only the
  /// pool's mutex.
  [[nodiscard]] Holes holes(Request& request, std::span<const std::uintptr_t> edges = {});

  /// As `Handover::holes`, with the ranges beside every site.
  [[nodiscard]] Holes holes_beside_sites(Request& request, const Holes::Foreign& foreign);

  /// Where to make a hole of `size` bytes. There may be no such place although `add_chunks` has
  /// room, unless the arena's blocks cannot lie in an alias.
  [[nodiscard]] Site site_for(const Request& request, const Holes& holes, std::size_t size);

  /// Backs what a site misses with the `moved` chunks of `holes`, and then with new ones. Returns
  /// the hole, which is in no heap; empty if there is no memory.
  [[nodiscard]] Range fill(Request& request, Holes& holes, const Site& site, ChunkList moved = {});

  /// Adds at least `bytes` of new chunks to the request's own heap, wherever there is room for
  /// them. False if there is no memory.
  [[nodiscard]] bool add_chunks(Request& request, std::size_t bytes);

  enum class From : std::uint8_t { all_arenas, spilled_arenas, the_general_arena };

  /// Which idle chunks to give back.
  struct Unwanted {
    std::size_t bytes;                      ///< It stops once they hold this many,
    std::size_t count = FreeSet::all;       ///< or at this many chunks.
    std::size_t most_bytes = FreeSet::all;  ///< A chunk that would bring them past this stays.
    std::size_t larger_than = 0;            ///< Smaller chunks stay.
    const Arena* useless_to = nullptr;      ///< If set, the chunks that this arena can have stay.
    From from = From::all_arenas;
    bool may_regrow = false;  ///< Whether they count towards the `Regrowth` of their class.

    [[nodiscard]] bool covers(const Arena& arena) const noexcept {
      if (useless_to != nullptr && arena.trades_with(*useless_to)) return false;
      if (from == From::spilled_arenas) return arena.zone.is_spilled;
      return from == From::all_arenas || arena.number == general_arena;
    }
  };

  /// Gives idle chunks back to the device, and returns their bytes.
  std::size_t release_idle(PoolLock& lock, const Unwanted& unwanted);

  /// Makes room for the request out of idle chunks that its arena cannot have. Returns how much.
  std::size_t release_useless(Request& request);

 private:
  struct Growing {
    const ThreadSlot* thread = nullptr;
    std::uintptr_t end = 0;
  };

  [[nodiscard]] std::size_t least_step(const Request& request) const noexcept;
  [[nodiscard]] std::size_t chunk_size(const Request& request) const noexcept;
  [[nodiscard]] std::size_t growth_for(const Request& request, std::size_t lacking) const noexcept;
  [[nodiscard]] bool is_in_vain(const Request& request, std::size_t added) const;

  const Epoch epoch_;
  PageTable& table_;
  AddressMap& addresses_;
  Handover& handover_;
  Arenas& arenas_;
  const ReservedCounter& reserved_;
  const std::size_t device_bytes_;
  const std::size_t most_addresses_;
  std::array<Growing, std::size_t{Arenas::most} * class_count> last_growth_{};  // By owner.
  bool was_refused_ = false;
};

}  // namespace quarry::detail
