#include "strategies/pool/chunk_mover.hpp"

#include <algorithm>

#include "strategies/pool/placement/chunk_lists.hpp"

namespace quarry::detail {

ChunkMover::~ChunkMover() {
  for (const Aliases::Unused& home : old_homes_) mapper_.unmap(home.mapped);
}

std::uintptr_t ChunkMover::take(Request& request, std::size_t reserved) {
  unmap_finished(request);
  // Streams that never catch up must leave the pool the addresses to grow in.
  if (old_bytes_ > std::min(addresses_.unbacked().bytes(), policy.idle_alias_factor * reserved))
    return 0;
  Heap& heap = request.cache.heap;
  const AddressMap::Site site = addresses_.site_for(request.size, request.own(), reserved, {});
  if (site.gap.empty()) return 0;
  const std::vector<Range> free = heap.large_ranges();
  const std::vector<Range> chunks = chunks_to_move(site, free, addresses_);
  const Range added = site.place(total_size(chunks));
  if (added.size < site.missing) return 0;
  const std::shared_ptr<const Fence> last_use = request.cache.fence(epoch_);
  if (last_use == nullptr) return 0;

  NewHomes new_homes;
  for (std::uintptr_t next = added.start; const Range chunk : chunks) {
    new_homes[chunk.start] = std::exchange(next, next + chunk.size);
  }
  old_homes_.reserve(old_homes_.size() + chunks.size());
  heap.carve(chunks, free);
  Rollback put_chunks_back([&] {
    for (const Range chunk : chunks) heap.put(chunk);
  });
  auto put_sides_back = site.remove_sides_from(request.own());
  if (!request.unlocked(
          [&] { return mapper_.map_again(added.start, chunks, addresses_.chunks()); })) {
    return 0;
  }
  put_sides_back.commit();
  put_chunks_back.commit();

  addresses_.move_chunks(new_homes, site, added, request.size_class);
  aliases_.change_homes(new_homes);
  old_bytes_ += added.size;
  for (const Range chunk : chunks) {
    mapper_.pages().vacate(chunk.start, chunk.size);
    old_homes_.push_back({.mapped = chunk, .addresses = {}, .last_use = last_use});
  }
  rules_.note_move(chunks.size());
  log(Level::debug, "pool moved ", added.size, " bytes, for a block of ", request.size);

  const Range hole = site.hole_around(added);
  if (hole.size > request.size) request.own().put(hole.after(request.size));
  return hole.start;
}

// Up to twice what the request can add, so that old homes dwindle with no long pause.
void ChunkMover::unmap_finished(Request& request) {
  const Rollback forget([&] {
    std::erase_if(old_homes_, [](const Aliases::Unused& home) { return home.mapped.empty(); });
  });
  std::size_t unmapped = 0;
  std::size_t busy = 0;
  for (Aliases::Unused& home : old_homes_) {
    if (unmapped >= 2 * request.size || busy == policy.batch) return;
    if (!home.last_use->passed()) {
      ++busy;
      continue;
    }
    request.unlocked([&] { mapper_.unmap(home.mapped); });
    addresses_.mark_unbacked(home.mapped);
    unmapped += home.mapped.size;
    old_bytes_ -= std::exchange(home.mapped, {}).size;
  }
}

void ChunkMover::list_fences(std::vector<std::shared_ptr<const Fence>>& fences) const {
  if (!epoch_.alive()) return;
  for (const Aliases::Unused& home : old_homes_) fences.push_back(home.last_use);
}

std::vector<Aliases::Unused> ChunkMover::take_old_homes() noexcept {
  for (const Aliases::Unused& home : old_homes_) addresses_.mark_unbacked(home.mapped);
  old_bytes_ = 0;
  return std::exchange(old_homes_, {});
}

}  // namespace quarry::detail
