// How a live block changes its size without room for a second one. It grows into the addresses
// after it, or else through an alias of its own chunks and some free ones.

#include "pool/pool.hpp"
#include "requests/recovery.hpp"

namespace quarry::detail {
namespace {

/// A block of up to this many chunks is copied if there is room. That is quicker than mapping them,
/// and leaves no chunk that is mostly unused.
constexpr std::size_t most_copied_chunks = 4;

}  // namespace

bool Pool::can_resize(StrategyBlock block) { return block.bytes > policy.largest_block[1]; }

void* Pool::resize(StrategyBlock block, std::size_t bytes, const Stream& stream) {
  const Range old{reinterpret_cast<std::uintptr_t>(block.pointer), round_up(block.bytes, granule)};
  const std::size_t size = round_up(bytes, granule);
  const ContextGuard guard(epoch());
  return size != old.size ? serve(stream, size, old, &Pool::take_resized) : block.pointer;
}

std::uintptr_t Pool::take_resized(Request& request, Range old) {
  request.lock_mapping();
  request.live_bytes = caches_.live_bytes() + request.size - old.size;
  const bool shrinks = request.size < old.size;
  std::uintptr_t start = shrinks ? take_copy(request, old) : take_larger(request, old);
  if (start == 0 && shrinks) {
    put(request, old.after(request.size));
    start = old.start;
  }
  if (start != 0) request.cache.count_bytes(static_cast<std::int64_t>(request.size - old.size));
  return start;
}

std::uintptr_t Pool::take_copy(Request& request, Range old) {
  const std::size_t kept = std::min(old.size, request.size);
  const std::size_t chunk = addresses_.chunk_at(aliases_.home_of(old.start + kept - 1))->home.size;
  if (kept > most_copied_chunks * chunk) return 0;
  const auto is_optional = set_for_scope(request_is_optional, true);
  const Range place{take_in_steps(request), request.size};
  if (place.start == 0) return 0;
  Rollback rollback([&] { put(request, place); });
  request.unlocked(
      [&] { table_.pages().move_contents(place.start, old.start, kept, 0, request.stream); });
  rollback.commit();
  put(request, old);
  return place.start;
}

std::uintptr_t Pool::take_larger(Request& request, Range old) {
  if (!growth_.could_hold(request.live_bytes, request.size)) return 0;
  table_.lacked_addresses = false;
  const std::size_t room = room_within(request, policy.slack_for(Effort::remapping));
  if (extend_at_home(request, old, room)) return old.start;
  if (const auto start = take_copy(request, old)) return start;
  if (const auto start = extend(request, old, room)) return start;
  request.is_hard_pressed = true;
  for (const auto waits : {Handover::Waits::never, waits_in_a_shortage(request)}) {
    handover_.merge_all(request, waits);
    if (const auto start = extend(request, old, reserved_counter().room())) return start;
  }
  return await_the_device(request);
}

std::uintptr_t Pool::extend(Request& request, Range block, std::size_t most_added) {
  if (extend_at_home(request, block, most_added)) return block.start;
  std::ignore = aliases_.make_room();
  unmap_some(request);
  while (true) {
    const std::uintptr_t end = aliases_.home_of(block.end() - 1) + 1;
    Holes holes = handover_.holes(request, foreign_chunks_for(request), {&end, 1});
    const auto [start, lacking] = aliases_.grow(request, holes, block);
    if (lacking == 0 || lacking > most_added) return start;
    if (!growth_.add_chunks(request, lacking, lacking)) return 0;
  }
}

bool Pool::extend_at_home(Request& request, Range block, std::size_t most_added) {
  if (addresses_.owner_at(block.start) != request.owner()) return false;
  const Range added{block.end(), request.size - block.size};
  Holes holes = handover_.holes(request, foreign_chunks_for(request), {&added.start, 1});
  const Range free = holes.around(added.start);
  if (free.size >= added.size) {
    holes.take(added);
    return true;
  }
  const Range gap{free.end(), addresses_.unbacked().size_starting_at(free.end())};
  const Site site{gap.start, gap, free, {}, round_up(added.size - free.size, addresses_.page())};
  if (site.missing > gap.size) return false;
  // Free chunks elsewhere come before new ones.
  const bool may_move = site.missing > most_added && table_.can_move();
  ChunkList moved = may_move ? holes.chunks_to_move(site) : ChunkList();
  if (site.missing > total_size(moved) + most_added) return false;
  const Range hole = growth_.fill(request, holes, site, std::move(moved), site.missing);
  if (hole.size > added.size) request.own().put(hole.after(added.size));
  return !hole.empty();
}

}  // namespace quarry::detail
