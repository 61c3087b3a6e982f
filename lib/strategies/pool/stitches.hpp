#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "strategies/pool/free_set.hpp"
#include "strategies/pool/page_map.hpp"

namespace quarry::detail {

/// Serves a large block from scattered free chunks, by mapping them end to end at new addresses.
///
/// The chunks keep their home addresses too, where they count as allocated while the block lives.
/// So nothing is unmapped, which would mean waiting for the device. And the stitch is kept after
/// its block is freed: when a program's loop comes round again, it is reused without a driver call.
class Stitches {
 public:
  explicit Stitches(PageMap& pages) noexcept : pages_(pages) {}

  /// The bytes of whole chunks in `free`.
  [[nodiscard]] std::size_t material_in(const FreeSet& free) const;

  /// A block from an existing stitch whose chunks are all in `free`; 0 if there is none.
  [[nodiscard]] std::uintptr_t reuse(std::size_t size, FreeSet& free);

  /// A block from a new stitch over chunks of `free`, which has the material; 0 if the device
  /// fails.
  [[nodiscard]] std::uintptr_t make(std::size_t size, FreeSet& free);

  /// Frees a stitched block: its memory goes into `free` under its home addresses.
  void put(Range block, FreeSet& free) noexcept;

  /// Whether some stitch has no block, or whole chunks past the end of its block. A chunk stays on
  /// the device for as long as it is mapped anywhere.
  [[nodiscard]] bool any_unused() const noexcept;

  /// Unmaps all of that. No work that used it may be running.
  void unmap_unused() noexcept;

  [[nodiscard]] std::size_t idle_count() const noexcept;
  [[nodiscard]] std::size_t idle_bytes() const noexcept;

 private:
  struct Stitch {
    Range alias;
    std::vector<Range> parts;
    std::size_t occupied = 0;  ///< The chunks that its block touches, in bytes.

    [[nodiscard]] bool idle() const noexcept { return occupied == 0; }
  };

  std::uintptr_t occupy(Stitch& stitch, std::size_t size, FreeSet& free) noexcept;

  PageMap& pages_;
  // Oldest first. A newer one never takes over an older one's request, so a loop settles down.
  std::vector<Stitch> stitches_;
};

}  // namespace quarry::detail
