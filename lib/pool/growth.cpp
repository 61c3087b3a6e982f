#include "pool/growth.hpp"

#include <algorithm>

#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

// Addresses cost nothing, and with plenty of them each class and thread can grow in its own place.
constexpr std::size_t addresses_per_limit = 8;
constexpr std::size_t addresses_per_device = 2;

/// The host's pages cost nothing until they are touched, so a laptop can replay a large GPU's
/// trace.
constexpr std::size_t least_host_addresses = 256 * gib;

/// A pool that can spill leaves CUDA some of the device, since the batch that fills it may need new
/// kernels, their stacks, and page tables. It asks for the free memory only now and then.
bool leaves_cuda_room(const ReservedCounter& reserved, const Epoch& epoch, std::size_t added) {
  const std::size_t left = std::min(256 * mib, reserved.away.spill_limit / 4);
  const std::size_t period = left / 2;
  if (period == 0 || epoch.is_host() || reserved.bytes_obtained % period + added < period) {
    return true;
  }
  return added + left <= Device(epoch.ordinal()).memory().free_bytes;
}

}  // namespace

Growth::Growth(const Epoch& epoch, Device device, PageTable& table, Handover& handover,
               Arenas& arenas, const ReservedCounter& reserved)
    : epoch_(epoch),
      table_(table),
      addresses_(table.addresses()),
      handover_(handover),
      arenas_(arenas),
      reserved_(reserved),
      device_bytes_(device.memory().total_bytes),
      most_addresses_(std::max(addresses_per_device * device_bytes_,
                               device.is_host() ? least_host_addresses : 0)) {}

bool Growth::could_hold(std::size_t total, std::size_t block) const noexcept {
  return block <= device_bytes_ &&
         total <= std::min(reserved_.limit().value_or(total), most_addresses_);
}

// It at most doubles the class, so that a few small blocks cannot pin a large chunk in each.
std::size_t Growth::least_step(const Request& request) const noexcept {
  const std::size_t within_limit =
      reserved_.limit().value_or(SIZE_MAX) / policy.chunks_in_limit / policy.minor_parts;
  const std::size_t step = request.cache.arena.regrowth.at(request.size_class).step();
  return std::max(
      addresses_.page(),
      std::bit_floor(std::min({step, within_limit, addresses_.bytes_of(request.owner())})));
}

std::size_t Growth::chunk_size(const Request& request) const noexcept {
  const std::size_t class_bytes = addresses_.bytes_of(request.owner());
  const std::size_t usual =
      policy.chunk_size(request.size, request.size_class, class_bytes, reserved_.limit());
  const bool is_for_sleep = request.cache.arena.zone.region != no_region && !reserved_.limit();
  // A wake's time goes by the number of chunks, so those of a large region hold several blocks.
  const std::size_t share = request.size_class == large_class ? class_bytes / 16 : 0;
  const std::size_t for_sleep =
      std::min(std::bit_floor(std::max(request.size, share)), policy.most_region_chunk);
  return std::max({least_step(request), usual, is_for_sleep ? for_sleep : 0});
}

// How much to add for a block that lacks some bytes, if there is room.
std::size_t Growth::growth_for(const Request& request, std::size_t lacking) const noexcept {
  // It grows by a whole chunk, unless that is much for a small pool.
  const auto usual_waste =
      static_cast<std::size_t>(policy.usual_slack * static_cast<double>(reserved_.bytes()));
  const std::size_t most_spare = std::max(policy.least_large_chunk, std::bit_floor(usual_waste));
  // A short remainder of a step would save few chunks, and the next block would pin it.
  const std::size_t whole_steps = round_up(lacking, least_step(request));
  return std::max(std::min(chunk_size(request), most_spare),
                  policy.is_minor(whole_steps - lacking, request.size) ? lacking : whole_steps);
}

// A small block gets no chunk that is larger than one made for it would be, since it pins all of
// it.
Holes::Foreign Growth::foreign_chunks_for(const Request& request) const noexcept {
  return {.largest_chunk = request.size_class == large_class ? FreeSet::all : chunk_size(request),
          .least_owned = least_major_bytes(request)};
}

std::size_t Growth::least_major_bytes(const Request& request) const noexcept {
  return request.is_hard_pressed ? 0 : reserved_.bytes() / policy.minor_parts;
}

std::uintptr_t Growth::take(Request& request, std::size_t most_added) {
  Holes own = holes_beside_sites(request, Holes::no_foreign);
  if (const auto start = own.take_best_fit(request.size)) return start;
  const Site site = site_for(request, own, request.size);
  return site.missing <= most_added ? take_at(request, own, site, {}) : 0;
}

std::uintptr_t Growth::take_new(Request& request, Place place, std::size_t chunk_size) {
  const std::size_t page = addresses_.page();
  const AwayBytes& away = reserved_.away;
  const std::size_t room = place == Place::device ? device_bytes_ : away.spill_limit - away.spilled;
  std::size_t size = round_up(request.size, page);
  if (size > room) return 0;
  // The ends of these ranges never join, so one is made to hold such blocks with little waste.
  while (size % request.size > size / 8 && size + page <= room) size += page;
  const Holes none(addresses_, request.cache.heap, request.size_class);
  const Site site = site_for(request, none, size);
  if (site.gap.empty()) return 0;
  const PageTable::Backing backing{.moved = {},
                                   .last_use = {},
                                   .new_bytes = size,
                                   .chunk_size = round_up(chunk_size, page),
                                   .exportable = request.cache.arena.exportable(),
                                   .place = place,
                                   .is_segment = request.cache.arena.holds_segments()};
  const Range added = table_.back(request, site, backing, request.owner());
  if (added.size > request.size) request.own().put(added.after(request.size));
  return added.start;
}

std::uintptr_t Growth::take_at(Request& request, Holes& holes, const Site& site, ChunkList moved) {
  assert(site.left.size < request.size);
  // The rest of the hole is idle if it is all new memory. A stream that has the turn takes that
  // too.
  const bool keeps_all =
      !moved.empty() || !site.right.empty() ||
      (request.size_class == large_class && handover_.has_the_turn(request.cache));
  const Range hole = fill(request, holes, site, std::move(moved));
  if (hole.empty()) return 0;
  const Range kept{hole.start, keeps_all ? hole.size : std::min(hole.size, request.run())};
  request.cache.taken_bytes += kept.size;
  if (kept.size > request.size) request.own().put(kept.after(request.size));
  if (kept.size < hole.size) request.cache.arena.idle.put(hole.after(kept.size));
  return hole.start;
}

void Growth::unmap_some(Request& request) {
  table_.unmap_finished(request, 2 + (request.size / chunk_size(request)));
}

Holes Growth::holes(Request& request, std::span<const std::uintptr_t> edges) {
  return handover_.holes(request, foreign_chunks_for(request), edges);
}

Holes Growth::holes_beside_sites(Request& request, const Holes::Foreign& foreign) {
  std::vector<std::uintptr_t> edges;
  addresses_.unbacked().for_each(
      0, [&](Range gap) { edges.insert(edges.end(), {gap.start, gap.end()}); });
  return handover_.holes(request, foreign, edges);
}

Site Growth::site_for(const Request& request, const Holes& holes, std::size_t size) {
  assert(request.may_map());
  // Streams of different threads grow in different places, so that each one's free ranges join.
  const Growing& last = last_growth_[request.owner()];
  const std::array ends{request.cache.heap.growth_ends[request.size_class],
                        last.thread == ThreadSlot::mine() ? last.end : 0};
  const auto find = [&] { return holes.best_site(size, reserved_.bytes(), ends); };
  if (const Site site = find(); !site.gap.empty()) return site;
  // A region is kept for good, so it is not added for a block that an alias can make of the gaps.
  const bool can_alias =
      !request.cache.arena.is_separate() && addresses_.unbacked().bytes() >= size;
  if (can_alias || addresses_.is_full()) return {.missing = size};

  const std::size_t page = addresses_.page();
  const std::size_t limit = std::min(reserved_.limit().value_or(most_addresses_), most_addresses_);
  const std::size_t least = round_up(std::max(size, reserved_.bytes() / 2), page) + page;
  const std::size_t wanted = std::min(addresses_per_limit * limit, most_addresses_);
  return table_.add_region(least, wanted) ? find() : Site{.missing = size};
}

// The device refuses only the chunk that it has no room for, after the others have been mapped. It
// may make room itself, as by evicting managed memory, so it is asked if the pool has too little.
bool Growth::is_in_vain(const Request& request, std::size_t added) const {
  if (!was_refused_ || request.insists || epoch_.is_host() || added <= chunk_size(request))
    return false;
  const bool has_enough = request.live_bytes != 0 && request.live_bytes <= reserved_.bytes();
  return has_enough && added > Device(epoch_.ordinal()).memory().free_bytes;
}

Range Growth::fill(Request& request, Holes& holes, const Site& site, ChunkList moved) {
  const std::size_t page = addresses_.page();
  const std::size_t moved_bytes = total_size(moved);
  const std::size_t lacking = excess_of(site.missing, moved_bytes);
  if (site.gap.empty() || lacking > reserved_.room() || lacking >= request.refused_bytes) return {};
  const std::size_t chunk = chunk_size(request);
  const std::size_t room = std::min(reserved_.room() / page * page, site.gap.size - moved_bytes);

  // These leave their heaps, so that no other request takes them while chunks are being mapped.
  std::vector<Range> parts{site.left, site.right};
  for (const auto& each : moved) parts.push_back(each->home);
  holes.take(parts);
  Rollback put_back([&] {
    for (const Range part : parts) {
      if (!part.empty()) request.cache.heap.put(part);
    }
  });

  PageTable::Backing backing{
      .moved = std::move(moved),
      .last_use = moved_bytes != 0 ? request.cache.pending_work(epoch_) : PendingWork(),
      .new_bytes =
          lacking != 0 ? std::max(lacking, std::min(growth_for(request, lacking), room)) : 0,
      .chunk_size = chunk,
      .exportable = request.cache.arena.exportable()};
  const auto back = [&] {
    if (!leaves_cuda_room(reserved_, epoch_, backing.new_bytes)) return Range();
    if (is_in_vain(request, backing.new_bytes)) {
      request.has_spared_the_device = true;
      return Range();
    }
    return table_.back(request, site, backing, request.owner());
  };
  Range added = back();
  if (added.empty() && std::exchange(backing.new_bytes, lacking) > lacking) added = back();
  if (added.empty() && lacking != 0) {
    request.refused_bytes = lacking;
    was_refused_ = true;
  }
  if (added.empty()) return {};
  put_back.commit();
  if (moved_bytes != 0)
    request.cache.note_move(epoch_, {added.start, moved_bytes}, backing.last_use);
  if (lacking != 0) {
    was_refused_ = was_refused_ && !request.insists;
    request.cache.arena.regrowth.at(request.size_class).note_growth(backing.new_bytes);
    last_growth_[request.owner()] = {ThreadSlot::mine(), added.end()};
    request.cache.heap.growth_ends[request.size_class] = added.end();
  }
  return site.hole_around(added);
}

bool Growth::add_chunks(Request& request, std::size_t bytes) {
  if (bytes > reserved_.room()) return false;
  const std::size_t goal = reserved_.bytes() + bytes;
  Holes none(addresses_, request.cache.heap, request.size_class);
  while (reserved_.bytes() < goal) {
    const std::size_t lacking = round_up(goal - reserved_.bytes(), addresses_.page());
    Site site = site_for(request, none, lacking);
    if (site.gap.empty() && !addresses_.unbacked().empty()) {
      site = site_for(request, none, addresses_.unbacked().largest());
    }
    const Range added = fill(request, none, site);
    if (added.empty()) return false;
    request.own().put(added);
  }
  return true;
}

std::size_t Growth::release_idle(PoolLock& lock, const Unwanted& unwanted) {
  ChunkList chunks;
  std::size_t taken = 0;
  const AtScopeEnd release([&] { table_.release(lock, chunks); });
  for (Arena& arena : arenas_) {
    if (!unwanted.covers(arena) || !arena.can_release()) continue;
    for (unsigned size_class = class_count; size_class-- != 0;) {
      FreeSet& set = arena.idle.of_class(size_class);
      for (const Range range : arena.idle.ranges_with_chunks(size_class, unwanted.larger_than)) {
        // From the last chunk down, so that what is left of the range keeps its start.
        const Range whole = addresses_.whole_chunks(range);
        for (std::uintptr_t end = whole.end(); end != whole.start;) {
          if (taken >= unwanted.bytes || chunks.size() == unwanted.count) return taken;
          const auto& chunk = addresses_.chunk_at(end - 1);
          const Range home = chunk->home;
          end = home.start;
          if (home.size <= unwanted.larger_than || home.size > unwanted.most_bytes - taken)
            continue;
          chunks.push_back(chunk);
          set.carve(range.start, home);
          taken += home.size;
          if (unwanted.may_regrow) arena.regrowth.at(size_class).note_release(home.size);
        }
      }
    }
  }
  return taken;
}

std::size_t Growth::release_useless(Request& request) {
  const std::size_t released =
      release_idle(request, {.bytes = request.size, .useless_to = &request.cache.arena});
  if (released != 0) request.refused_bytes = FreeSet::all;
  return released;
}

}  // namespace quarry::detail
