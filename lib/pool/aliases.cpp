#include "pool/aliases.hpp"

#include <algorithm>
#include <functional>
#include <set>

#include <quarry/detail/alignment.hpp>

#include "support/log.hpp"

namespace quarry::detail {
namespace {

using Slots = std::span<const Mapping::Slot>;

/// The slots from the one that has `address` on.
Slots slots_from(Slots slots, std::uintptr_t address) {
  const auto end_of = [](const Mapping::Slot& slot) { return slot.addresses.end(); };
  return {std::ranges::upper_bound(slots, address, {}, end_of), slots.end()};
}

/// Calls `visit` with the homes of `bytes`. Those that follow each other and have one owner are one
/// range.
template <class Visit>
void for_each_home(Slots slots, Range bytes, const AddressMap& addresses, const Visit& visit) {
  Range run;
  for (const auto& [mapped, chunk] : slots_from(slots, bytes.start)) {
    const Range part = mapped.overlap(bytes);
    if (part.empty()) break;
    const Range home{chunk->home.start + (part.start - mapped.start), part.size};
    if (home.start == run.end() &&
        addresses.owner_at(home.start) == addresses.owner_at(run.start)) {
      run.size += home.size;
    } else if (const Range before = std::exchange(run, home); !before.empty()) {
      visit(before);
    }
  }
  if (!run.empty()) visit(run);
}

/// How many bytes from `start` on are free at their homes.
std::size_t free_bytes_from(Slots slots, std::uintptr_t start, const Holes& holes) {
  std::uintptr_t next = start;
  for (const auto& [mapped, chunk] : slots_from(slots, start)) {
    const Range home = chunk->home.after(next - mapped.start);
    next += holes.around(home.start).overlap(home).size;
    if (next != mapped.end()) break;
  }
  return next - start;
}

/// Where the bytes that are free at their homes begin, of those that end at `end`. It looks no
/// further back than the slot that has `start`.
std::uintptr_t start_of_free_bytes(Slots slots, std::uintptr_t start, std::uintptr_t end,
                                   const Holes& holes) {
  for (auto slot = slots.end() - std::ssize(slots_from(slots, end - 1));; --slot) {
    const Range home{slot->chunk->home.start, end - slot->addresses.start};
    end -= holes.around(home.end() - 1).overlap(home).size;
    if (end != slot->addresses.start || end <= start) return end;
  }
}

/// The start of the first stretch of `size` bytes that are free at their homes, or 0. Each stretch
/// is tried from its end, so that one byte in use rules out many.
std::uintptr_t first_fit(Slots slots, Range mapped, std::size_t size, const Holes& holes) {
  for (std::uintptr_t start = mapped.start; start + size <= mapped.end();) {
    const std::uintptr_t free = start_of_free_bytes(slots, start, start + size, holes);
    if (free <= start) return start;
    // The next one starts in the free end of the chunk that has that byte, if not later.
    slots = slots_from(slots, free - 1);
    const auto& [addresses, chunk] = slots.front();
    const Range free_end = holes.around(chunk->home.end() - 1).overlap(chunk->home);
    start = round_up(addresses.end() - free_end.size, texture_alignment);
  }
  return 0;
}

/// The largest hole's part that is the free end of a chunk in use, and so can begin a block.
Range largest_free_end(const Holes& holes, const AddressMap& addresses) {
  Range largest;
  for (const Range hole : holes.all()) {
    const Range chunk = addresses.chunk_at(hole.start)->home;
    const Range end = between(round_up(hole.start, texture_alignment), chunk.end());
    if (hole.start != chunk.start && hole.end() >= chunk.end() && end.size > largest.size)
      largest = end;
  }
  return largest;
}

/// Adds chunks whose first `size` bytes in all are free, and that neither `chunks` nor `mapped`
/// has. Returns how many bytes are lacking.
std::size_t add_free_chunks(ChunkList& chunks, std::size_t size, const Holes& holes,
                            const AddressMap& addresses, bool is_scarce, Slots mapped = {}) {
  std::set<const Chunk*> used;
  for (const auto& chunk : chunks) used.insert(chunk.get());
  for (const Mapping::Slot& slot : mapped) used.insert(slot.chunk.get());

  // The largest holes come first, being likely to be free together again.
  std::vector<Range> by_size(holes.all().begin(), holes.all().end());
  std::ranges::sort(by_size, std::greater(), &Range::size);
  std::shared_ptr<Chunk> last;
  std::size_t last_size = FreeSet::all;  // What is free at its start.
  for (auto hole = by_size.begin(); hole != by_size.end() && last == nullptr; ++hole) {
    addresses.for_each_chunk(addresses.whole_chunks(*hole), [&](const auto& chunk) {
      if (last != nullptr || used.contains(chunk.get())) return;
      if (chunk->home.size < size) {
        size -= chunks.emplace_back(chunk)->home.size;
      } else {
        last = chunk;
        last_size = chunk->home.size;
      }
    });
  }

  // A chunk that is in use anyway saves a whole one, but is less likely to be free again next time.
  if (last != nullptr && !is_scarce) by_size.clear();
  std::size_t most_free = 0;
  for (const Range hole : by_size) {
    const auto& chunk = addresses.chunk_at(hole.end() - 1);
    const std::size_t free = hole.end() - chunk->home.start;
    if (free >= chunk->home.size || free > hole.size || used.contains(chunk.get())) continue;
    most_free = std::max(most_free, free);
    if (free < size || free >= last_size) continue;
    last = chunk;
    last_size = free;
  }
  if (last == nullptr) return size - most_free;
  chunks.push_back(last);
  return 0;
}

}  // namespace

Range Aliases::Alias::mapped() const noexcept {
  const std::uintptr_t start = mapping->reservation.start;
  return between(start, mapping->slots.empty() ? start : mapping->slots.back().addresses.end());
}

std::uintptr_t Aliases::reuse(const Request& request, Holes& holes) {
  for (Alias& alias : aliases_) {
    const Range block{first_fit(alias.mapping->slots, alias.mapped(), request.size, holes),
                      request.size};
    if (block.start == 0) continue;
    std::vector<Range> homes;
    for_each_home(alias.mapping->slots, block, addresses_,
                  [&](Range home) { homes.push_back(home); });
    holes.take(homes);
    for (const Range home : homes) table_.vacate(home);
    alias.live_bytes += block.size;
    return block.start;
  }
  return 0;
}

Aliases::Mapped Aliases::make(Request& request, Holes& holes) {
  // An alias that ends with free bytes leaves less to be mapped.
  Alias* best = nullptr;
  Range free_end;
  for (Alias& alias : aliases_) {
    const Range mapped = alias.mapped();
    if (mapped.empty() || mapped.end() + request.size > alias.mapping->reservation.end()) continue;
    const std::uintptr_t start =
        start_of_free_bytes(alias.mapping->slots, mapped.start, mapped.end(), holes);
    const Range end = between(round_up(start, texture_alignment), mapped.end());
    if (end.size > free_end.size) {
      best = &alias;
      free_end = end;
    }
  }
  if (best != nullptr && !policy.is_minor(free_end.size, request.size)) {
    const std::optional<bool> is_mapped =
        extend(request, holes, *best, {free_end.start, request.size});
    if (is_mapped) return {.start = *is_mapped ? free_end.start : 0};
  }

  ChunkList chunks;
  const Range first = largest_free_end(holes, addresses_);
  if (!first.empty()) chunks.push_back(addresses_.chunk_at(first.start));
  if (first.size < request.size) {
    const std::size_t lacking =
        add_free_chunks(chunks, request.size - first.size, holes, addresses_, table_.has_limit());
    if (lacking != 0) return {.lacking = lacking};
  }
  Alias* alias = add(total_size(chunks));
  if (alias == nullptr) return {};
  const std::size_t offset = first.empty() ? 0 : first.start - chunks.front()->home.start;
  const Range block{alias->mapped().start + offset, request.size};
  return {.start = map_and_occupy(request, holes, *alias, chunks, block) ? block.start : 0};
}

// Takes `bytes`, which start in the alias or at its end, and appends the chunks that they need.
// Returns whether that worked, or nothing if they are not free, or there are too few chunks or
// addresses.
std::optional<bool> Aliases::extend(Request& request, Holes& holes, Alias& alias, Range bytes) {
  const Slots slots = alias.mapping->slots;
  const Range mapped = bytes.overlap(alias.mapped());
  if (free_bytes_from(slots, bytes.start, holes) < mapped.size) return std::nullopt;
  ChunkList chunks;
  if (mapped != bytes && add_free_chunks(chunks, bytes.size - mapped.size, holes, addresses_,
                                         table_.has_limit(), slots) != 0)
    return std::nullopt;
  if (alias.mapped().end() + total_size(chunks) > alias.mapping->reservation.end())
    return std::nullopt;
  return map_and_occupy(request, holes, alias, chunks, bytes);
}

Aliases::Mapped Aliases::grow(Request& request, Holes& holes, Range block) {
  const std::size_t added = request.size - block.size;
  Alias* const old = find(block.start);
  if (old != nullptr) {
    const std::optional<bool> is_mapped = extend(request, holes, *old, {block.end(), added});
    if (is_mapped) return {.start = *is_mapped ? block.start : 0};
  }

  std::vector<Mapping::Slot> slots = slots_under(block);
  const Range last = slots.back().addresses;
  const std::size_t rest = last.end() - block.end();
  const bool keeps_last = free_bytes_from(slots, block.end(), holes) >= std::min(rest, added);
  const Range copied = keeps_last ? Range{block.end(), 0} : last.overlap(block);
  const Range copied_home{keeps_last ? 0 : home_of(copied.start), copied.size};
  if (!keeps_last) slots.pop_back();
  const std::size_t offset = slots.empty() ? 0 : block.start - slots.front().addresses.start;
  ChunkList chunks;
  for (const Mapping::Slot& slot : slots) chunks.push_back(slot.chunk);
  if (const std::size_t kept = total_size(chunks); kept < offset + request.size) {
    const std::size_t lacking = add_free_chunks(chunks, offset + request.size - kept, holes,
                                                addresses_, table_.has_limit());
    if (lacking != 0) return {.lacking = lacking};
  }

  Alias* alias = add(total_size(chunks));
  if (alias == nullptr) return {};
  const Range grown{alias->mapped().start + offset, request.size};
  const Range new_part = grown.after(block.size - copied.size);
  if (!map_and_occupy(request, holes, *alias, chunks, new_part)) return {};
  Rollback rollback([&] { free_unused(new_part, request.cache.heap); });
  request.unlocked([&] {
    table_.pages().move_contents(grown.start, block.start, block.size, block.size - copied.size,
                                 request.stream);
  });
  rollback.commit();

  alias->live_bytes += block.size - copied.size;
  if (!copied.empty()) request.cache.heap.put(copied_home);
  request.cache.note_busy(epoch_, request.stream, PendingFrees::everywhere);
  request.cache.note_use(epoch_, request.stream);
  if (old != nullptr) note_free(*old, block, request.cache.key, request.cache.pending_work(epoch_));
  return {.start = grown.start};
}

// Appends `chunks` to the alias, and takes the homes of `block`, which then lies in it, from
// `holes`.
bool Aliases::map_and_occupy(Request& request, Holes& holes, Alias& alias, const ChunkList& chunks,
                             Range block) {
  std::vector<Mapping::Slot> slots = alias.mapping->slots;
  for (std::uintptr_t next = alias.mapped().end(); const auto& chunk : chunks) {
    slots.push_back({{std::exchange(next, next + chunk->home.size), chunk->home.size}, chunk});
  }
  std::vector<Range> homes;
  for_each_home(slots, block, addresses_, [&](Range home) { homes.push_back(home); });
  holes.take(homes);
  alias.live_bytes += block.size;
  Rollback put_back([&] {
    for (const Range home : homes) request.cache.heap.put(home);
    alias.live_bytes -= block.size;
  });
  if (!chunks.empty() && !table_.append(request, *alias.mapping, chunks)) return false;
  put_back.commit();
  for (const Range home : homes) table_.vacate(home);
  return true;
}

void Aliases::free(const Request& request, Range bytes) noexcept {
  visit_homes(bytes, [&](Range home) { request.cache.note_busy(epoch_, request.stream, home); });
  request.cache.note_use(epoch_, request.stream);
  free_into(request.cache, bytes);
}

void Aliases::free_into(StreamCache& cache, Range bytes) noexcept {
  if (addresses_.owner_at(bytes.start) != AddressMap::in_alias) return cache.heap.put(bytes);
  free(bytes, cache.heap, cache.key, cache.pending_work(epoch_));
}

void Aliases::free_unused(Range bytes, Heap& heap) noexcept {
  constexpr std::uint64_t no_streams_key = 0;
  if (addresses_.owner_at(bytes.start) != AddressMap::in_alias) return heap.put(bytes);
  free(bytes, heap, no_streams_key, {});
}

std::uintptr_t Aliases::keep_even(const Request& request, Range block) noexcept {
  free_into(request.cache, odd_granule_of(block));
  return round_up(block.start, texture_alignment);
}

void Aliases::free(Range block, Heap& heap, std::uint64_t stream_key, PendingWork work) noexcept {
  Alias* alias = find(block.start);
  if (alias == nullptr) return;
  for_each_home(alias->mapping->slots, block, addresses_, [&](Range home) { heap.put(home); });
  note_free(*alias, block, stream_key, std::move(work));
}

void Aliases::note_free(Alias& alias, Range block, std::uint64_t stream_key,
                        PendingWork work) noexcept {
  constexpr std::size_t usual_streams = 8;
  assert(alias.live_bytes >= block.size);
  table_.vacate(block);
  alias.live_bytes -= block.size;
  alias.last_used = table_.chunks_moved;
  const bool is_listed =
      stream_key != StreamCache::no_stream && attempt("note the use of an alias", [&] {
        if (alias.uses.size() >= usual_streams && !alias.uses.contains(stream_key)) {
          std::erase_if(alias.uses, [](const auto& use) { return use.second.is_finished(); });
        }
        alias.uses[stream_key] = std::move(work);
      });
  if (!is_listed) alias.unlisted_use = PendingWork(epoch_);
}

std::vector<Mapping::Slot> Aliases::slots_under(Range bytes) const {
  std::vector<Mapping::Slot> slots;
  if (const Alias* alias = find(bytes.start)) {
    for (const Mapping::Slot& slot : slots_from(alias->mapping->slots, bytes.start)) {
      if (slot.addresses.start < bytes.end()) slots.push_back(slot);
    }
  } else {
    addresses_.for_each_chunk(bytes,
                              [&](const auto& chunk) { slots.push_back({chunk->home, chunk}); });
  }
  return slots;
}

void Aliases::visit_homes(Range bytes, const std::function<void(Range)>& visit) const {
  const Alias* alias = find(bytes.start);
  alias != nullptr ? for_each_home(alias->mapping->slots, bytes, addresses_, visit) : visit(bytes);
}

std::uintptr_t Aliases::home_of(std::uintptr_t address) const noexcept {
  const Alias* alias = find(address);
  if (alias == nullptr) return address;
  const auto& [mapped, chunk] = slots_from(alias->mapping->slots, address).front();
  return chunk->home.start + (address - mapped.start);
}

const Aliases::Alias* Aliases::find(std::uintptr_t address) const noexcept {
  if (addresses_.owner_at(address) != AddressMap::in_alias) return nullptr;
  const auto found = std::ranges::find_if(
      aliases_, [&](const Alias& alias) { return alias.mapping->reservation.contains(address); });
  return found != aliases_.end() ? &*found : nullptr;
}

Aliases::Alias* Aliases::find(std::uintptr_t address) noexcept {
  return const_cast<Alias*>(std::as_const(*this).find(address));  // NOLINT(*-const-cast)
}

// A block that grows keeps its addresses until it is four times as large.
Aliases::Alias* Aliases::add(std::size_t bytes) {
  List added(1);
  added.front().mapping = table_.add_alias(bytes, 4 * bytes);
  if (added.front().mapping == nullptr) return nullptr;
  aliases_.splice(aliases_.end(), added);
  return &aliases_.back();
}

bool Aliases::make_room() {
  const std::size_t most_addresses = 4 * PageTable::address_share();
  // Up to two, so that their number falls although each call is followed by a new one.
  for (int retired = 0;; ++retired) {
    auto oldest = aliases_.end();
    std::size_t idle = 0;
    std::size_t addresses = 0;
    for (auto alias = aliases_.begin(); alias != aliases_.end(); ++alias) {
      if (alias->live_bytes != 0) continue;
      ++idle;
      addresses += alias->mapping->reservation.size;
      if (oldest == aliases_.end() || alias->last_used < oldest->last_used) oldest = alias;
    }
    const bool is_too_much = idle > policy.aliases || addresses > most_addresses;
    if (idle == 0 || retired == 2 ||
        (!is_too_much && table_.chunks_moved - oldest->last_used < policy.alias_lifetime)) {
      return aliases_.size() < policy.aliases && !is_too_much;
    }
    retire(oldest);
  }
}

void Aliases::retire_idle() {
  for (auto next = aliases_.begin(); next != aliases_.end();) {
    if (const auto alias = next++; alias->live_bytes == 0) retire(alias);
  }
}

void Aliases::retire(List::iterator alias) {
  std::vector<PendingWork> works;
  for (const auto& [stream_key, work] : alias->uses) works.push_back(work);
  if (!alias->unlisted_use.is_finished()) works.push_back(alias->unlisted_use);
  if (works.empty()) works.emplace_back();
  table_.retire(alias->mapping, works);
  aliases_.erase(alias);
}

}  // namespace quarry::detail
