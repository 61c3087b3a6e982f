#pragma once

#include <array>
#include <bitset>
#include <list>
#include <optional>

#include "platform/pages.hpp"
#include "platform/sight.hpp"
#include "platform/stream_state.hpp"
#include "pool/placement/heap.hpp"
#include "pool/regrowth.hpp"
#include "requests/zones.hpp"

namespace quarry::detail {

/// Free memory that becomes idle once `work` has finished. Later frees do not join it, so even a
/// stream that is never idle gives it up in the end.
struct SealedHeap {
  SealedHeap(const AddressMap& addresses, NodeStore& store, unsigned arena) noexcept
      : heap(addresses, store, arena) {}

  Heap heap;
  PendingWork work;
};

// The kinds of arena that a zone can have.
inline constexpr unsigned general_arena = 0;
inline constexpr unsigned arrays_arena = 1;   ///< CuPy's.
inline constexpr unsigned tensors_arena = 2;  ///< PyTorch's.
inline constexpr unsigned arena_kinds = 3;

/// A part of the pool whose chunks hold no other part's blocks.
struct Arena {
  Arena(Zone zone, unsigned kind, const AddressMap& addresses, NodeStore& store) noexcept
      : zone(zone),
        kind(kind),
        number(number_of(zone, kind)),
        idle(addresses, store, number),
        unfenced(addresses, store, number) {}

  [[nodiscard]] static constexpr unsigned number_of(Zone zone, unsigned kind) noexcept {
    return (zone.number() * arena_kinds) + kind;
  }

  /// Any tensor can be sent, so all their chunks are exportable. So are arrays' where the hooks
  /// serve `cudaIpcGetMemHandle`. No others are, since UCX would map only a block's first chunk.
  [[nodiscard]] Exportable exportable() const noexcept {
    return Exportable{kind == tensors_arena || (kind == arrays_arena && has_hooks) ||
                      holds_segments()};
  }

  /// Whether the two can have each other's whole chunks. If not, one must give a chunk back to the
  /// device for the other to make a new one. So whoever has mapped the chunk under a framework's
  /// block never sees anything but that framework's blocks there.
  [[nodiscard]] bool trades_with(const Arena& other) const noexcept {
    return number == other.number ||
           (zone.number() == other.zone.number() && exportable() == Exportable::no &&
            other.exportable() == Exportable::no);
  }

  /// Throws unless it serves requests now.
  void require_open() const;

  /// Whether a stream's cache may serve a request with no look at the arena.
  [[nodiscard]] bool allows_fast_path() const noexcept {
    return !is_asleep && !is_in_transit && !arrival && !is_separate();
  }

  [[nodiscard]] bool holds_segments() const noexcept { return zone.region == segments_region; }

  /// Whether its blocks are counted one by one, and no search is made for them.
  [[nodiscard]] bool is_separate() const noexcept { return zone.is_spilled || holds_segments(); }

  /// Whether its idle chunks may be unmapped now.
  [[nodiscard]] bool can_release() const {
    return !is_in_transit && earlier_work.is_finished() && (!arrival || arrival->is_finished());
  }

  const Zone zone;
  const unsigned kind;
  const unsigned number;
  const bool has_hooks = Sight::has_hooks();
  Heap idle;            ///< Memory that no work uses.
  SealedHeap unfenced;  ///< Memory that is safe only after a wait for the device.

  /// Work from before `place_barrier`, which may still use `idle`. All later work comes
  /// behind it, but an unmap would not.
  PendingWork earlier_work;

  std::array<Regrowth, class_count> regrowth{};

  bool is_asleep = false;
  bool is_in_transit = false;          ///< See `Residence`.
  std::optional<PendingWork> arrival;  ///< The copies of a queued wake. They write free ranges too.
};

/// A pool's arenas. Those of the first zone are made at once, and any other with its first request.
class Arenas {
 public:
  static constexpr unsigned most = Arena::number_of({.region = most_regions}, 0);
  static_assert(most * class_count < AddressMap::in_alias);

  Arenas(const AddressMap& addresses, NodeStore& store);

  [[nodiscard]] Arena& of(Zone zone, unsigned kind);

  /// One that has been made.
  [[nodiscard]] Arena& operator[](unsigned number) const noexcept { return *by_number_[number]; }

  [[nodiscard]] auto begin() noexcept { return all_.begin(); }
  [[nodiscard]] auto end() noexcept { return all_.end(); }

  /// It also holds for the arenas that the region gets later.
  void set_asleep(unsigned region, bool is_asleep) noexcept;

  [[nodiscard]] bool is_asleep(unsigned region) const noexcept { return sleeping_regions_[region]; }

 private:
  const AddressMap& addresses_;
  NodeStore& store_;
  std::list<Arena> all_;
  std::array<Arena*, most> by_number_{};
  std::bitset<most_regions> sleeping_regions_;
};

/// The kind of arena that `stream` allocates from. A block goes back to its own, whichever stream
/// frees it.
[[nodiscard]] inline unsigned arena_of(StreamRef stream) noexcept {
  const FrameworkStream* framework = framework_of(stream);
  if (framework == nullptr) return general_arena;
  return framework->sends_blocks ? tensors_arena : arrays_arena;
}

}  // namespace quarry::detail
