#include "pool/chunk_mover.hpp"

#include <algorithm>

#include "pool/placement/chunk_lists.hpp"

namespace quarry::detail {

ChunkMover::~ChunkMover() {
  for (const OldHome& home : old_homes_) mapper_.unmap(home.mapped);
}

// Stops after `most_bytes`, or when it has found `most_busy` old homes that work may still use.
template <class Unmap>
void ChunkMover::retire_finished(std::size_t most_bytes, std::size_t most_busy,
                                 const Unmap& unmap) {
  const Rollback forget(
      [&] { std::erase_if(old_homes_, [](const OldHome& home) { return home.mapped.empty(); }); });
  std::size_t unmapped = 0;
  std::size_t busy = 0;
  for (OldHome& home : old_homes_) {
    if (unmapped >= most_bytes || busy == most_busy) return;
    if (!home.last_use.is_finished()) {
      ++busy;
      continue;
    }
    unmap(home.mapped);
    addresses_.mark_unbacked(home.mapped);
    unmapped += home.mapped.size;
    old_bytes_ -= std::exchange(home.mapped, {}).size;
  }
}

std::uintptr_t ChunkMover::take(Request& request, std::size_t reserved) {
  // Up to twice what the request can add, so that old homes dwindle with no long pause.
  retire_finished(2 * request.size, policy.batch,
                  [&](Range home) { request.unlocked([&] { mapper_.unmap(home); }); });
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
  const PendingWork last_use = request.cache.pending_work(epoch_);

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
    old_homes_.push_back({chunk, last_use});
  }
  rules_.note_move(chunks.size());
  log(Level::debug, "pool moved ", added.size, " bytes, for a block of ", request.size);

  const Range hole = site.hole_around(added);
  if (hole.size > request.size) request.own().put(hole.after(request.size));
  return hole.start;
}

void ChunkMover::list_pending_work(std::vector<PendingWork>& pending) const {
  for (const OldHome& home : old_homes_) pending.push_back(home.last_use);
}

void ChunkMover::take_finished(std::vector<UnusedMapping>& unused) {
  retire_finished(FreeSet::all, FreeSet::all, [&](Range home) { unused.push_back({home}); });
}

}  // namespace quarry::detail
