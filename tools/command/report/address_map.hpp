#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace quarry::tools {

struct PlacedBlock {
  std::uintptr_t address;
  std::size_t bytes;
  std::uint16_t stream;
};

/// Where the live blocks lie at one moment, in a bounded number of pieces.
struct AddressMap {
  /// Neighbours are joined as long as they fit into this fraction of the map.
  static constexpr std::size_t resolution = 1024;

  /// One block, or several small neighbours.
  struct Piece {
    std::size_t offset = 0;  ///< In the map.
    std::size_t length = 0;  ///< With the gaps between its blocks.
    std::uintptr_t address = 0;
    std::size_t live_bytes = 0;
    std::size_t blocks = 0;
    std::uint16_t stream = 0;  ///< Of its largest block.
    bool gap_omitted = false;  ///< A gap was left out before it, or within it.
  };

  AddressMap() = default;

  /// Leaves out each gap that is longer than `longest_gap`.
  AddressMap(std::vector<PlacedBlock> blocks, std::size_t longest_gap);

  std::size_t length = 0;
  std::vector<Piece> pieces;
};

}  // namespace quarry::tools
