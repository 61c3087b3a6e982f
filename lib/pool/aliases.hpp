#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "pool/mapper.hpp"
#include "pool/placement/waste_rules.hpp"
#include "pool/stream_cache.hpp"

namespace quarry::detail {

/// Serves a large block from scattered free chunks, by mapping them end to end at other addresses.
///
/// The chunks keep their home addresses, where they count as allocated while the block lives. The
/// alias outlasts its block, so the next round of a loop reuses it with no call to the device.
/// Everything needs the pool's mutex, and what maps or unmaps also needs its mapping mutex.
class Aliases {
 public:
  Aliases(const Epoch& epoch, const AddressMap& addresses, Mapper& mapper, WasteRules& rules)
      : epoch_(epoch), addresses_(addresses), mapper_(mapper), rules_(rules) {}
  ~Aliases();

  Aliases(const Aliases&) = delete;
  Aliases& operator=(const Aliases&) = delete;

  /// The bytes of whole chunks in `heap`.
  [[nodiscard]] std::size_t chunk_bytes_in(const Heap& heap) const;

  /// A block from an alias whose chunks are free in the request's own heap, or 0. It maps nothing.
  [[nodiscard]] std::uintptr_t reuse(Request& request);

  /// A block from the whole chunks of the request's own heap, or 0.
  [[nodiscard]] std::uintptr_t make(Request& request, std::size_t reserved);

  /// The result of `grow`. If both are 0, there was no memory or no addresses for the mapping.
  struct Grown {
    std::uintptr_t start = 0;
    std::size_t lacking = 0;  ///< The bytes of whole chunks that the heap is short of.
  };

  /// Enlarges a live block to the request's size with whole chunks of the request's own heap. Only
  /// if its last chunk is partly another block's is that one piece copied.
  [[nodiscard]] Grown grow(Request& request, Range block, std::size_t reserved);

  /// The chunks under some bytes of a live block, and the offset of the first byte in the first.
  struct Homes {
    std::vector<Range> chunks;
    std::size_t offset = 0;
  };
  [[nodiscard]] Homes homes_of(Range bytes) const;

  /// The home address after the last byte of a live block.
  [[nodiscard]] std::uintptr_t home_end_of(Range block) const;

  /// Frees an alias's block into `heap`.
  void free(std::uintptr_t start, Heap& heap, PendingWork last_use) noexcept;

  /// False for a while after the program has needed more aliases than are kept.
  [[nodiscard]] bool pay_off() const noexcept { return remappings_ >= next_trial_; }

  /// Retires up to two idle aliases. Call it before mapping chunks again, so that aliases stay
  /// within bounds with no long pause. False if there are far too many to `make` another, and work
  /// may use them all. The request then awaits the oldest.
  bool retire_some(Request& request, std::size_t reserved);

  /// Adds the work that keeps `take_finished` from taking a mapping.
  void list_pending_work(std::vector<PendingWork>& pending) const;

  /// Moves what is unused into `unused`, since a chunk stays on the device while it is mapped
  /// anywhere.
  void take_finished(std::vector<UnusedMapping>& unused);

  /// The home addresses of the chunks that are mapped.
  [[nodiscard]] std::set<std::uintptr_t> homes() const;

  /// Adds the addresses that are mapped.
  void list_mapped(std::vector<Range>& mapped) const;

  /// Call it when free chunks get other home addresses.
  void change_homes(const NewHomes& new_homes) noexcept;

 private:
  struct Alias {
    Range addresses;
    std::vector<Range> homes{};  ///< Of its chunks, in order.
    std::size_t mapped = 0;
    std::size_t block = 0;  ///< The size of its live block, if it has one.
    PendingWork last_use{};
    std::uint64_t freed_at = 0;
    /// Where its block starts, if that grew from within a chunk. Such an alias is not used again.
    std::size_t offset = 0;

    [[nodiscard]] Range mapped_range() const noexcept { return {addresses.start, mapped}; }
    [[nodiscard]] bool is_finished() const { return last_use.is_finished(); }
    [[nodiscard]] bool has_unused_chunks() const noexcept {
      return block == 0 || mapped - homes.back().size >= offset + block;
    }
  };

  [[nodiscard]] Alias* choose_to_extend(std::size_t size, std::span<const Range> free,
                                        std::size_t reserved);
  void occupy(std::span<const Range> homes, Request& request, std::span<const Range> free);
  [[nodiscard]] std::size_t index_of(std::uintptr_t address) const noexcept;
  void mark_idle(Alias& alias, PendingWork last_use) noexcept;
  [[nodiscard]] Range reserve_addresses(std::size_t mapped, std::size_t reserved);
  Range shorten(Alias& alias, std::size_t bytes) noexcept;
  [[nodiscard]] std::vector<Alias>::iterator choose_to_retire(std::size_t reserved);

  const Epoch epoch_;
  const AddressMap& addresses_;
  Mapper& mapper_;
  WasteRules& rules_;
  // Oldest first. A newer one never takes over an older one's request, so a loop settles down.
  std::vector<Alias> aliases_;
  std::uint64_t remappings_ = 0;  // The clock by which idle aliases age.
  std::uint64_t next_trial_ = 0;
};

}  // namespace quarry::detail
