// How a live block grows without a copy: into the addresses after it, or else through an alias of
// its own chunks and some free ones.

#include <algorithm>

#include "pool/placement/chunk_lists.hpp"
#include "pool/pool.hpp"

namespace quarry::detail {
namespace {

// Returns the block's bytes in that chunk, of which the last `others_bytes` are not the block's.
Range drop_last_chunk(Aliases::Homes& homes, std::size_t others_bytes) {
  const Range last = homes.chunks.back();
  homes.chunks.pop_back();
  const std::size_t offset = homes.chunks.empty() ? std::exchange(homes.offset, 0) : 0;
  return Range{last.start, last.size - others_bytes}.after(offset);
}

}  // namespace

bool Pool::can_grow(StrategyBlock block) { return block.bytes > policy.largest_block.back(); }

void* Pool::grow(StrategyBlock block, std::size_t bytes, const Stream& stream) {
  const Range old{reinterpret_cast<std::uintptr_t>(block.pointer), round_up(block.bytes, granule)};
  const ContextGuard guard(epoch());
  const std::scoped_lock mapping(mapping_mutex_);
  Request request = begin_request(stream, round_up(bytes, granule));
  const std::size_t added = request.size - old.size;
  if (added == 0) return block.pointer;
  const std::size_t live = caches_.live_bytes() + added;
  mapper_.lacked_addresses = false;
  if (!growth_.could_hold(live, request.size)) return nullptr;
  reserve_nodes(request);
  auto new_peak = rules_.expect_live(live, caches_.live_blocks());

  std::uintptr_t start = extend(request, old, rules_.grows_before_moving(reserved_bytes(), added));
  if (start == 0) {
    if (const auto found = handover_.take_finished(request, Handover::Threads::all)) {
      request.own().put({found, request.size});
    }
    start = extend(request, old, rules_.grows_before_merging(reserved_bytes(), added));
  }
  for (const auto waiting : {Handover::Waiting::never, waiting_in_a_shortage(request)}) {
    if (start != 0) break;
    handover_.merge_all(request, waiting);
    start = extend(request, old, true);
  }
  if (start == 0) return nullptr;
  new_peak.commit();
  request.cache.count_bytes(static_cast<std::int64_t>(added));
  return reinterpret_cast<void*>(start);
}

std::uintptr_t Pool::extend(Request& request, Range block, bool may_grow) {
  handover_.gather(request);
  handover_.gather_at(request, aliases_.home_end_of(block));
  if (extend_at_home(request, block, may_grow)) return block.start;

  aliases_.retire_some(request, reserved_bytes());
  while (true) {
    const auto [start, lacking] = aliases_.grow(request, block, reserved_bytes());
    if (lacking == 0 || !may_grow) return start;
    if (!growth_.add_chunks(request, lacking, lacking)) return 0;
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

Aliases::Homes Aliases::homes_of(Range bytes) const {
  Homes homes;
  std::uintptr_t next = 0;  // The address, as the block has it, of the chunk to look at.
  const auto add = [&](Range home) {
    if (homes.chunks.empty()) homes.offset = bytes.start - next;
    if (next + home.size > bytes.start && next < bytes.end()) homes.chunks.push_back(home);
    next += home.size;
  };
  if (const std::size_t index = index_of(bytes.start); index != aliases_.size()) {
    next = aliases_[index].addresses.start;
    std::ranges::for_each(aliases_[index].homes, add);
    return homes;
  }
  auto chunk = std::prev(addresses_.chunks().upper_bound(bytes.start));
  for (next = chunk->first; next < bytes.end(); ++chunk) add({chunk->first, chunk->second.size});
  return homes;
}

std::uintptr_t Aliases::home_end_of(Range block) const {
  const auto [chunks, offset] = homes_of(block);
  return chunks.back().end() - (total_size(chunks) - offset - block.size);
}

Aliases::Grown Aliases::grow(Request& request, Range block, std::size_t reserved) {
  aliases_.reserve(aliases_.size() + 1);
  const std::size_t index = index_of(block.start);
  Alias* const old = index != aliases_.size() ? &aliases_[index] : nullptr;
  if (old != nullptr && request.size <= old->block) return {.start = block.start};

  // A grown block takes all of its last chunk, so that it can grow again without a copy.
  const std::size_t owned = old != nullptr ? old->block : block.size;
  Homes homes = homes_of({block.start, owned});
  const Range last = homes.chunks.back();
  const Range rest = last.after(last.size - (total_size(homes.chunks) - homes.offset - owned));
  Heap& heap = request.cache.heap;
  FreeSet& last_set = heap.of_class(addresses_.class_at(last.start));
  const bool keeps_last = rest.empty() || last_set.size_starting_at(rest.start) >= rest.size;
  const Range copied = keeps_last ? Range{} : drop_last_chunk(homes, rest.size);
  const std::size_t kept_count = homes.chunks.size();
  const std::size_t kept = total_size(homes.chunks);
  const std::size_t wanted =
      homes.offset + request.size - std::min(homes.offset + request.size, kept);
  const std::vector<Range> free = heap.large_ranges();
  const std::size_t total = kept + add_free_chunks(homes.chunks, wanted, free, addresses_);
  if (total - kept < wanted) return {.lacking = wanted - (total - kept)};

  std::vector<Range> taken(homes.chunks.begin() + static_cast<std::ptrdiff_t>(kept_count),
                           homes.chunks.end());
  taken.reserve(taken.size() + 1);
  heap.carve(taken, free);
  for (const Range chunk : taken) mapper_.pages().vacate(chunk.start, chunk.size);
  if (keeps_last && !rest.empty()) last_set.carve(rest.start, taken.emplace_back(rest));
  Rollback put_back([&] {
    for (const Range range : taken) heap.put(range);
    request.cache.note_use(epoch_, request.stream);
  });

  const bool stays = old != nullptr && keeps_last && old->homes.size() == kept_count &&
                     total <= old->addresses.size;
  const Range addresses = stays ? old->addresses : reserve_addresses(total, reserved);
  if (addresses.empty()) return {};
  Range mapped{addresses.start + (stays ? kept : 0), 0};
  Rollback unmap([&] { mapper_.unmap(mapped, stays ? Range{} : addresses); });
  const std::span added = std::span(homes.chunks).subspan(stays ? kept_count : 0);
  const bool is_ready = added.empty() || request.unlocked([&] {
    if (!mapper_.map_again(mapped.start, added, addresses_.chunks())) return false;
    mapped.size = total_size(added);
    if (!stays) {
      mapper_.pages().move_contents(addresses.start + homes.offset, block.start, block.size,
                                    kept - homes.offset, request.stream);
    }
    return true;
  });
  if (!is_ready) return {};
  unmap.commit();
  put_back.commit();

  if (!copied.empty()) heap.put(copied);
  request.cache.note_use(epoch_, request.stream);
  if (old != nullptr && !stays) mark_idle(*old, request.cache.pending_work(epoch_));
  Alias& alias = old != nullptr && stays ? *old : aliases_.emplace_back(addresses);
  alias.homes = std::move(homes.chunks);
  alias.mapped = total;
  alias.offset = homes.offset;
  alias.block = total - homes.offset;
  return {.start = addresses.start + alias.offset};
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
