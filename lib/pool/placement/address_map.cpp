#include "pool/placement/address_map.hpp"

#include <algorithm>
#include <cassert>

namespace quarry::detail {

std::size_t total_size(const ChunkList& chunks) noexcept {
  std::size_t size = 0;
  for (const auto& chunk : chunks) size += chunk->home.size;
  return size;
}

void AddressMap::add_region(Range range) {
  const std::size_t pages = range.size / page();
  regions_.at(region_count_) = {range, std::make_unique_for_overwrite<std::uint16_t[]>(pages),
                                std::make_unique_for_overwrite<Neighbours[]>(pages)};
  ++region_count_;
  // The last page stays unbacked, so that no range runs on into another region.
  unbacked_.put({range.start, range.size - page()});
}

void AddressMap::add_chunks(Chunks& added, std::uintptr_t gap, Owner owner) noexcept {
  const auto capped = [](std::size_t count) {
    return static_cast<std::uint16_t>(std::min<std::size_t>(count, UINT16_MAX));
  };
  for (const auto& [start, chunk] : added) {
    chunk->home.start = start;
    Neighbours* const neighbours = neighbours_at(start);
    const std::size_t pages = chunk->home.size / page();
    for (std::size_t index = 0; index < pages; ++index)
      neighbours[index] = {.before = capped(index), .after = capped(pages - 1 - index)};
  }
  const Range range = between(added.begin()->first, added.rbegin()->second->home.end());
  assert(range.end() <= gap + unbacked_.size_starting_at(gap));
  unbacked_.carve(gap, range);
  chunks_.merge(added);
  write_owner(range, owner);
}

void AddressMap::remove_chunk(const Chunk& chunk) noexcept {
  owned_bytes_[owner_at(chunk.home.start)] -= chunk.home.size;
  chunks_.erase(chunk.home.start);
}

void AddressMap::set_owner(Range chunks, Owner owner) noexcept {
  assert(whole_chunks(chunks) == chunks && owner_at(chunks.start) == owner_at(chunks.end() - 1));
  owned_bytes_[owner_at(chunks.start)] -= chunks.size;
  write_owner(chunks, owner);
}

void AddressMap::write_owner(Range chunks, Owner owner) noexcept {
  owned_bytes_[owner] += chunks.size;
  std::fill_n(entry_for(chunks.start, &Region::owner_of_page), chunks.size / page(),
              static_cast<std::uint16_t>(owner));
}

Range AddressMap::chunks_around(Range homes) const noexcept {
  const std::uintptr_t first = homes.start >> page_shift_;
  const std::uintptr_t last = (homes.end() - 1) >> page_shift_;
  return between((first - neighbours_at(homes.start)->before) << page_shift_,
                 (last + 1 + neighbours_at(homes.end() - 1)->after) << page_shift_);
}

Range AddressMap::whole_chunks(Range range) const noexcept {
  if (range.size < page()) return {range.start, 0};
  const Range first = chunk_at(range.start)->home;
  const Range last = chunk_at(range.end() - 1)->home;
  return between(first.start == range.start ? first.start : first.end(),
                 last.end() == range.end() ? last.end() : last.start);
}

Range AddressMap::first_chunks(Range range, std::size_t bytes) const noexcept {
  const Range whole = whole_chunks(range);
  const Range wanted{whole.start, std::min(whole.size, bytes)};
  return wanted.empty() ? wanted : chunks_around(wanted);
}

}  // namespace quarry::detail
