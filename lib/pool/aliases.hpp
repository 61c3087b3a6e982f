#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "pool/page_table.hpp"

namespace quarry::detail {

/// Serves large blocks from scattered free chunks, by mapping them end to end at other addresses.
///
/// The chunks keep their homes, where a block's bytes count as allocated while it lives. An alias
/// outlasts its blocks, and any stretch of it that is free at home can serve another. So the next
/// round of a loop needs no call to the device.
///
/// Everything needs the pool's mutex, and what maps also needs its mapping mutex.
class Aliases {
 public:
  Aliases(const Epoch& epoch, PageTable& table) noexcept
      : epoch_(epoch), table_(table), addresses_(table.addresses()) {}

  [[nodiscard]] std::size_t size() const noexcept { return aliases_.size(); }

  [[nodiscard]] bool contains(std::uintptr_t address) const noexcept {
    return find(address) != nullptr;
  }

  /// A block from an alias that there is already, or 0.
  [[nodiscard]] std::uintptr_t reuse(const Request& request, Holes& holes);

  /// The start of a block that was mapped, or else the bytes of whole chunks that were lacking. If
  /// both are 0, there was no memory or no addresses for the mapping.
  struct Mapped {
    std::uintptr_t start = 0;
    std::size_t lacking = 0;
  };

  /// A block from a new alias.
  [[nodiscard]] Mapped make(Request& request, Holes& holes);

  /// Enlarges a live block to the request's size. Only if the rest of its last chunk is not free
  /// is its piece of that chunk copied.
  [[nodiscard]] Mapped grow(Request& request, Holes& holes, Range block);

  /// Frees all or part of a block, in an alias or not, on the request's stream.
  void free(const Request& request, Range bytes) noexcept;

  /// The same for bytes that only work which the locked `cache` knows of may use.
  void free_into(StreamCache& cache, Range bytes) noexcept;

  /// The same for bytes whose own work, if they had any, has finished.
  void free_unused(Range bytes, Heap& heap) noexcept;

  /// Takes back a new block's first or last granule, and returns the even start of the rest.
  [[nodiscard]] std::uintptr_t keep_even(const Request& request, Range block) noexcept;

  /// Frees all or part of a block that lies in an alias into `heap`. `work` may still use it, and
  /// replaces any earlier work of the same `stream_key`.
  void free(Range block, Heap& heap, std::uint64_t stream_key, PendingWork work) noexcept;

  /// The chunks under some bytes of a live block, in an alias or not, at the block's addresses.
  [[nodiscard]] std::vector<Mapping::Slot> slots_under(Range bytes) const;

  /// Calls `visit` with the home addresses of some bytes of a live block, in an alias or not.
  void visit_homes(Range bytes, const std::function<void(Range)>& visit) const;

  /// The home address of a live block's byte.
  [[nodiscard]] std::uintptr_t home_of(std::uintptr_t address) const noexcept;

  /// Retires aliases that have long been idle. Returns whether another can be made without costing
  /// a loop one that it needs. If not, the program is no loop, or too long a one.
  [[nodiscard]] bool make_room();

  /// Retires all that are idle.
  void retire_idle();

 private:
  struct Alias {
    std::shared_ptr<Mapping> mapping;
    std::size_t live_bytes = 0;
    std::uint64_t last_used = 0;                  ///< In `PageTable::chunks_moved`.
    std::map<std::uint64_t, PendingWork> uses{};  ///< Of its freed blocks, by their streams' keys.
    PendingWork unlisted_use{};                   ///< Stands for those that could not be added.

    [[nodiscard]] Range mapped() const noexcept;
  };
  using List = std::list<Alias>;

  [[nodiscard]] const Alias* find(std::uintptr_t address) const noexcept;
  [[nodiscard]] Alias* find(std::uintptr_t address) noexcept;
  [[nodiscard]] Alias* add(std::size_t bytes);
  void note_free(Alias& alias, Range block, std::uint64_t stream_key, PendingWork work) noexcept;
  void retire(List::iterator alias);
  std::optional<bool> extend(Request& request, Holes& holes, Alias& alias, Range bytes);
  bool map_and_occupy(Request& request, Holes& holes, Alias& alias, const ChunkList& chunks,
                      Range block);

  const Epoch epoch_;
  PageTable& table_;
  AddressMap& addresses_;
  // Oldest first. A newer one never takes over an older one's request, so a loop settles down.
  List aliases_;
};

}  // namespace quarry::detail
