// How a live block grows without a copy: into the addresses after it, or else through an alias of
// its own chunks and some free ones.

#include <algorithm>

#include "strategies/pool/pool.hpp"

namespace quarry::detail {

bool Pool::can_grow(StrategyBlock block) { return block.bytes > policy.largest_block.back(); }

void* Pool::grow(StrategyBlock block, std::size_t bytes, const Stream& stream) {
  const Range old{reinterpret_cast<std::uintptr_t>(block.pointer), round_up(block.bytes, granule)};
  const ContextGuard guard(epoch());
  const std::scoped_lock mapping(mapping_mutex_);
  Request request = begin_request(stream, round_up(bytes, granule));
  const std::size_t added = request.size - old.size;
  if (added == 0) return block.pointer;
  const std::size_t live = caches_.live_bytes() + added;
  if (!growth_.could_hold(live)) return nullptr;
  reserve_nodes(request);
  rules_.note_live(live, caches_.live_blocks());

  std::uintptr_t start = extend(request, old, rules_.grows_before_moving(reserved_bytes(), added));
  if (start == 0) {
    if (const auto found = handover_.take_finished(request, Handover::Threads::all)) {
      request.own().put({found, request.size});
    }
    start = extend(request, old, rules_.grows_before_merging(reserved_bytes(), added, 1));
  }
  if (start == 0) {
    handover_.merge_all(request);
    start = extend(request, old, true);
  }
  if (start != 0) request.cache.count_bytes(static_cast<std::int64_t>(added));
  return reinterpret_cast<void*>(start);
}

std::uintptr_t Pool::extend(Request& request, Range block, bool may_grow) {
  handover_.gather(request);
  handover_.gather_at(request, aliases_.home_end_of(block));
  if (extend_at_home(request, block, may_grow)) return block.start;

  while (true) {
    const auto [start, lacking] = aliases_.grow(request, block, reserved_bytes());
    if (lacking == 0 || !may_grow) return start;
    // The free chunks beside the site have been counted already.
    AddressMap::Site site = growth_.site_for(request, lacking);
    site.missing = std::min(round_up(lacking, addresses_.page()), site.gap.size);
    const Range added = growth_.grow(request, site, lacking);
    if (added.empty()) return 0;
    request.own().put(added);
  }
}

bool Pool::extend_at_home(Request& request, Range block, bool may_grow) {
  if (addresses_.class_at(block.start) != request.size_class) return false;
  const std::size_t added = request.size - block.size;
  const std::size_t free = request.own().size_starting_at(block.end());
  if (free >= added) {
    request.own().carve(block.end(), {block.end(), added});
    return true;
  }
  const AddressMap::Site site = addresses_.site_after({block.end(), free}, added);
  if (!may_grow || site.gap.empty()) return false;
  // Free chunks elsewhere come before new ones.
  if (aliases_.chunk_bytes_in(request.cache.heap) >= free + site.missing &&
      !rules_.grows_before_moving(reserved_bytes(), site.missing)) {
    return false;
  }
  const Range hole = growth_.grow(request, site, site.missing);
  if (hole.size > added) request.own().put(hole.after(added));
  return !hole.empty();
}

BlockChunks Pool::chunks_under(StrategyBlock bytes) {
  if (!can_export_chunks(device())) return {};
  const std::scoped_lock lock(mutex_);
  const auto [homes, offset] =
      aliases_.homes_of({reinterpret_cast<std::uintptr_t>(bytes.pointer), bytes.bytes});
  BlockChunks result{.chunks = {}, .offset = offset};
  for (const Range home : homes) {
    result.chunks.push_back({home.size, addresses_.chunks().at(home.start).handle});
  }
  return result;
}

}  // namespace quarry::detail
