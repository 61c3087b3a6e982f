#include "command/report/address_map.hpp"

#include <algorithm>

namespace quarry::tools {
namespace {

/// Calls `visit` with each block, its offset in the map, and whether a gap before it was left out.
/// Returns the length of the map.
template <class Visit>
std::size_t lay_out(const std::vector<PlacedBlock>& blocks, std::size_t longest_gap, Visit visit) {
  std::size_t offset = 0;
  std::uintptr_t end = blocks.front().address;
  for (const PlacedBlock& block : blocks) {
    // The blocks of a faulty strategy may overlap, and are then drawn one after the other.
    const std::size_t gap = block.address - std::min(end, block.address);
    const bool cut = gap > longest_gap;
    if (!cut) offset += gap;
    visit(block, offset, cut);
    offset += block.bytes;
    end = block.address + block.bytes;
  }
  return offset;
}

}  // namespace

AddressMap::AddressMap(std::vector<PlacedBlock> blocks, std::size_t longest_gap) {
  if (blocks.empty()) return;
  std::ranges::sort(blocks, {}, &PlacedBlock::address);
  length = lay_out(blocks, longest_gap, [](const auto&...) {});

  std::size_t largest = 0;
  lay_out(blocks, longest_gap, [&](const PlacedBlock& block, std::size_t offset, bool cut) {
    const std::size_t end = offset + block.bytes;
    if (pieces.empty() || end - pieces.back().offset > length / resolution) {
      pieces.push_back({.offset = offset, .address = block.address});
      largest = 0;
    }
    Piece& piece = pieces.back();
    piece.length = end - piece.offset;
    piece.live_bytes += block.bytes;
    ++piece.blocks;
    piece.gap_omitted |= cut;
    if (block.bytes > largest) piece.stream = block.stream;
    largest = std::max(largest, block.bytes);
  });
}

}  // namespace quarry::tools
