#include "strategies/pool/chunk_mover.hpp"

#include <algorithm>

#include "strategies/pool/placement/chunk_lists.hpp"

namespace quarry::detail {

ChunkMover::~ChunkMover() {
  for (const Aliases::Unused& home : old_homes_) mapper_.unmap(home.mapped);
}

std::uintptr_t ChunkMover::take(Request& request, std::size_t reserved) {
  aliases_.retire_some(request, reserved);
  // This bounds the addresses that the old homes take, when streams never catch up.
  if (unmap_finished(request) > reserved) return 0;
  Heap& heap = request.cache.heap;
  const AddressMap::Site site = addresses_.site_for(request.size, request.own(), reserved, {});
  if (site.gap.empty()) return 0;
  const std::vector<Range> free = heap.large_ranges();
  const std::vector<Range> chunks = chunks_to_move(site, free, addresses_);
  const Range added = site.place(total_size(chunks));
  if (added.size < site.missing) return 0;
  const std::shared_ptr<const Fence> last_use = request.cache.fence(epoch_);
  if (last_use == nullptr) return 0;

  old_homes_.reserve(old_homes_.size() + chunks.size());
  heap.carve(chunks, free);
  Rollback put_chunks_back([&] {
    for (const Range chunk : chunks) heap.put(chunk);
  });
  auto put_sides_back = site.set_sides_aside(request.own());
  if (!request.unlocked(
          [&] { return mapper_.map_again(added.start, chunks, addresses_.chunks()); })) {
    return 0;
  }
  put_sides_back.commit();
  put_chunks_back.commit();

  addresses_.move_chunks(chunks, site, added, request.size_class);
  std::uintptr_t next = added.start;
  for (const Range chunk : chunks) {
    mapper_.pages().vacate(chunk.start, chunk.size);
    aliases_.change_home(chunk.start, std::exchange(next, next + chunk.size));
    old_homes_.push_back({.mapped = chunk, .addresses = {}, .last_use = last_use});
  }
  rules_.note_move(chunks.size(), added.size);
  log(Level::debug, "pool moved ", added.size, " bytes, for a block of ", request.size);

  const Range hole = site.hole_around(added);
  if (hole.size > request.size) request.own().put(hole.after(request.size));
  return hole.start;
}

// Returns the bytes of the old homes that are left.
std::size_t ChunkMover::unmap_finished(Request& request) {
  std::size_t left = 0;
  for (std::size_t index = old_homes_.size(); index-- != 0;) {
    const Range home = old_homes_[index].mapped;
    if (!old_homes_[index].last_use->passed()) {
      left += home.size;
      continue;
    }
    std::swap(old_homes_[index], old_homes_.back());
    old_homes_.pop_back();
    request.unlocked([&] { mapper_.unmap(home); });
    addresses_.mark_unbacked(home);
  }
  return left;
}

void ChunkMover::list_fences(std::vector<std::shared_ptr<const Fence>>& fences) const {
  if (!epoch_.alive()) return;
  for (const Aliases::Unused& home : old_homes_) fences.push_back(home.last_use);
}

std::vector<Aliases::Unused> ChunkMover::take_old_homes() noexcept {
  for (const Aliases::Unused& home : old_homes_) addresses_.mark_unbacked(home.mapped);
  return std::exchange(old_homes_, {});
}

}  // namespace quarry::detail
