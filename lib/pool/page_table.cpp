#include "pool/page_table.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// The size of a GPU's pages. The host's are smaller, which would only make more chunks.
constexpr std::size_t usual_page = 2 * mib;

std::size_t page_size(const Pages& pages, std::optional<std::size_t> limit) {
  const std::size_t most = limit ? *limit / policy.chunks_in_limit : usual_page;
  return std::max(std::bit_floor(std::min(usual_page, most)), pages.granularity());
}

}  // namespace

PageTable::PageTable(Device device, std::optional<std::size_t> limit, ReservedCounter& reserved,
                     NodeStore& store)
    : pages_(Pages::of(device)),
      reserved_(reserved),
      addresses_(page_size(*pages_, limit), store),
      users_(device, [this](Device user, AccessList::Mapped mapped) {
        return pages_->open_to(user, mapped.start, mapped.size);
      }) {}

PageTable::~PageTable() {
  bytes_away_anywhere -= reserved_.away.total();
  for (const auto& [home, chunk] : addresses_.chunks()) destroy(home, *chunk);
  for (const Range range : reservations_) pages_->free_addresses(range.start, range.size);
  for (const AddressMap::Region& region : addresses_.regions())
    pages_->free_addresses(region.range.start, region.range.size);
}

std::size_t PageTable::address_share() {
  constexpr std::size_t shares = 32;
  rlimit allowed{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &allowed);
  std::size_t used_pages = 0;
  if (allowed.rlim_cur != RLIM_INFINITY) std::ifstream("/proc/self/statm") >> used_pages;
  const std::size_t used = std::min<std::size_t>(used_pages * getpagesize(), allowed.rlim_cur);
  return (allowed.rlim_cur - used) / shares;
}

Range PageTable::reserve_addresses(std::size_t least, std::size_t wanted) {
  assert(least % addresses_.page() == 0);
  for (wanted = std::min(wanted, address_share());; wanted /= 2) {
    const std::size_t bytes = std::max(least, round_up(wanted, addresses_.page()));
    if (const auto start = pages_->reserve_addresses(bytes)) return {*start, bytes};
    if (bytes == least) break;
  }
  lacked_addresses = true;
  return {};
}

bool PageTable::add_region(std::size_t least, std::size_t wanted) {
  const Range region = reserve_addresses(least, wanted);
  if (region.empty()) return false;
  Rollback rollback([&] { pages_->free_addresses(region.start, region.size); });
  addresses_.add_region(region);
  rollback.commit();
  return true;
}

std::shared_ptr<Mapping> PageTable::add_alias(std::size_t least, std::size_t wanted) {
  auto alias = std::make_shared<Mapping>();
  reservations_.reserve(std::bit_ceil(reservations_.size() + 1));
  alias->reservation = reserve_addresses(least, wanted);
  if (alias->reservation.empty()) return nullptr;
  reservations_.push_back(alias->reservation);
  return alias;
}

// As `ReservedCounter::obtain`, in any place. The mapping mutex guards the counts of the others.
template <class Take>
bool PageTable::obtain(Place place, std::size_t bytes, bool is_segment, const Take& take) {
  if (place == Place::device) return is_segment ? take() : reserved_.obtain(bytes, take);
  const AwayBytes& away = reserved_.away;
  if ((place == Place::spilled && away.spilled + bytes > away.spill_limit) || !take()) return false;
  count_away(place, bytes, is_segment);
  return true;
}

void PageTable::count_away(Place place, std::size_t bytes, bool is_segment) noexcept {
  AwayBytes& away = reserved_.away;
  (place == Place::nowhere   ? away.asleep
   : place == Place::spilled ? away.spilled
                             : away.offloaded) += bytes;
  away.peak_on_host = std::max(away.peak_on_host.load(), away.on_host());
  if (is_segment) away.in_segments += bytes;
  bytes_away_anywhere += bytes;
}

void PageTable::uncount(Place place, const Chunk& chunk) noexcept {
  if (place != Place::device) return count_away(place, -chunk.home.size, chunk.is_segment);
  if (!chunk.is_segment) reserved_.unreserve(chunk.home.size);
}

Range PageTable::back(PoolLock& lock, const Site& site, const Backing& backing, Owner owner) {
  assert(lock.may_map());
  const std::size_t moved = total_size(backing.moved);
  const Range range = site.place(moved + backing.new_bytes);
  assert(!range.empty() && range.size <= site.gap.size);

  // All that needs host memory comes first. Until it has slots, the entry stands for nothing.
  Chunks chunks;
  std::vector<Mapping::Slot> slots;
  for (std::uintptr_t next = range.start; const auto& chunk : backing.moved) {
    chunks[std::exchange(next, next + chunk->home.size)] = chunk;
    slots.push_back({chunk->home, chunk});
  }
  const auto old_homes = moved != 0 ? std::make_shared<Mapping>() : nullptr;
  if (moved != 0) unused_.add(old_homes, backing.last_use);

  const auto map_all = [&] {
    if (!map_again(range.start, backing.moved)) return false;
    Rollback unmap_moved([&] { unmap(range.start, backing.moved); });
    Chunks created;
    Rollback destroy_created([&] {
      for (const auto& [home, chunk] : created) destroy(home, *chunk);
    });
    if (!create(range.after(moved), backing, created)) return false;
    if (!users_.open({range.start, range.size})) return false;
    destroy_created.commit();
    unmap_moved.commit();
    chunks.merge(created);
    return true;
  };
  const auto map_unlocked = [&] { return lock.unlocked(map_all); };
  if (!(backing.new_bytes != 0
            ? obtain(backing.place, backing.new_bytes, backing.is_segment, map_unlocked)
            : map_unlocked()))
    return {};

  for (const auto& [home, chunk] : slots) {
    addresses_.remove_chunk(*chunk);
    chunk->other_addresses.back() = home.start;
    vacate(home);
  }
  addresses_.add_chunks(chunks, site.whole_gap_start, owner);
  moved_bytes += moved;
  chunks_moved += slots.size();
  old_home_bytes_ += moved;
  unused_chunks_ += slots.size();
  if (moved != 0) old_homes->slots = std::move(slots);
  log(Level::debug, "pool moved ", moved, " bytes and grew by ", backing.new_bytes, " to ",
      reserved_.bytes());
  return range;
}

bool PageTable::append(PoolLock& lock, Mapping& alias, const ChunkList& chunks) {
  assert(lock.may_map());
  const Range range{
      alias.slots.empty() ? alias.reservation.start : alias.slots.back().addresses.end(),
      total_size(chunks)};
  assert(range.end() <= alias.reservation.end());
  alias.slots.reserve(alias.slots.size() + chunks.size());
  const bool is_mapped = lock.unlocked([&] {
    if (!map_again(range.start, chunks)) return false;
    Rollback rollback([&] { unmap(range.start, chunks); });
    if (!users_.open({range.start, range.size})) return false;
    rollback.commit();
    return true;
  });
  if (!is_mapped) return false;
  for (std::uintptr_t next = range.start; const auto& chunk : chunks) {
    alias.slots.push_back(
        {{std::exchange(next, next + chunk->home.size), chunk->home.size}, chunk});
  }
  moved_bytes += range.size;
  chunks_moved += chunks.size();
  log(Level::debug, "pool mapped ", range.size, " bytes again");
  return true;
}

void PageTable::retire(const std::shared_ptr<Mapping>& alias, std::span<const PendingWork> works) {
  assert(!works.empty());
  for (const PendingWork& work : works) unused_.add(alias, work);
  unused_chunks_ += alias->slots.size();
}

bool PageTable::unmap_finished(PoolLock& lock, std::size_t most) {
  assert(lock.may_map());
  std::size_t unmapped = 0;
  std::shared_ptr<Mapping> mapping;
  while (unmapped < most &&
         unused_.take_finished(1, [&](auto& each) { mapping = std::move(each); }) != 0) {
    if (mapping.use_count() != 1) continue;  // It waits for other work too.
    const Range reservation = mapping->reservation;
    lock.unlocked([&] {
      for (const auto& [addresses, chunk] : mapping->slots) unmap(addresses.start, *chunk);
      if (!reservation.empty()) pages_->free_addresses(reservation.start, reservation.size);
    });
    std::erase(reservations_, reservation);
    unmapped += 1 + mapping->slots.size();
    unused_chunks_ -= mapping->slots.size();
    if (!reservation.empty()) continue;
    for (const auto& [home, chunk] : mapping->slots) {
      addresses_.mark_unbacked(home);
      old_home_bytes_ -= home.size;
    }
  }
  return unmapped != 0;
}

bool PageTable::is_congested() const noexcept {
  constexpr std::size_t most_unused_chunks = 16'384;  // A trim takes 0.4 s to unmap them.
  return unused_chunks_ > most_unused_chunks;
}

// Since no work uses them, they can be unmapped even from aliases that are in use.
void PageTable::release(PoolLock& lock, const ChunkList& chunks) noexcept {
  assert(lock.may_map());
  for (const auto& chunk : chunks) {
    addresses_.remove_chunk(*chunk);
    addresses_.mark_unbacked(chunk->home);
    const std::uintptr_t home = std::exchange(chunk->home.start, 0);
    lock.unlocked([&] { destroy(home, *chunk); });
    uncount(chunk->place, *chunk);
  }
}

void PageTable::evict(PoolLock& lock, Chunk& chunk) noexcept {
  assert(lock.may_map() && chunk.place == Place::device);
  chunk.place = Place::nowhere;
  count_away(Place::nowhere, chunk.home.size, chunk.is_segment);
  lock.unlocked([&] {
    unmap_everywhere(chunk);
    pages_->release(chunk.handle);
  });
  uncount(Place::device, chunk);
}

bool PageTable::restore(PoolLock& lock, Chunk& chunk) {
  assert(lock.may_map() && chunk.place == Place::nowhere);
  std::optional<Pages::Chunk> memory;
  const auto create_and_map = [&] {
    memory = create_memory(chunk, Place::device);
    if (!memory) return false;
    Rollback rollback([&] { pages_->release(*memory); });
    if (!map_everywhere(chunk, *memory)) return false;
    rollback.commit();
    return true;
  };
  if (!obtain(Place::device, chunk.home.size, chunk.is_segment,
              [&] { return lock.unlocked(create_and_map); })) {
    return false;
  }
  chunk.handle = memory.value();
  uncount(std::exchange(chunk.place, Place::device), chunk);
  return true;
}

std::shared_ptr<Chunk> PageTable::add_twin(PoolLock& lock, const Chunk& chunk, Place place) {
  assert(lock.may_map());
  const std::size_t size = chunk.home.size;
  const Range range = reserve_addresses(size, size);
  if (range.empty()) return nullptr;
  Rollback free_addresses([&] { pages_->free_addresses(range.start, size); });
  const Backing backing{.moved = {},
                        .last_use = {},
                        .chunk_size = size,
                        .exportable = Exportable{chunk.is_exportable},
                        .place = place,
                        .is_segment = chunk.is_segment};
  Chunks created;
  Rollback destroy_created([&] {
    for (const auto& [home, twin] : created) destroy(home, *twin);
  });
  const auto map = [&] {
    return create(range, backing, created) && users_.open({range.start, size});
  };
  if (!obtain(place, size, chunk.is_segment, [&] { return lock.unlocked(map); })) return nullptr;
  destroy_created.commit();
  free_addresses.commit();
  return created.begin()->second;
}

void PageTable::remove_twin(PoolLock& lock, Chunk& twin) noexcept {
  lock.unlocked([&] {
    destroy(twin.home.start, twin);
    pages_->free_addresses(twin.home.start, twin.home.size);
  });
  uncount(twin.place, twin);
}

bool PageTable::swap_memory(PoolLock& lock, Chunk& chunk, Chunk& twin) {
  assert(lock.may_map());
  const bool is_mapped = lock.unlocked([&] {
    unmap_everywhere(chunk);
    // The page tables that this needs were given back a moment ago.
    Rollback map_old([&] {
      bool is_back = false;
      attempt("map memory again", [&] { is_back = map_everywhere(chunk, chunk.handle); });
      if (!is_back) log(Level::critical, "could not map ", chunk.home.size, " live bytes again");
    });
    if (!map_everywhere(chunk, twin.handle)) return false;
    map_old.commit();
    return true;
  });
  if (!is_mapped) return false;
  std::swap(chunk.handle, twin.handle);
  std::swap(chunk.place, twin.place);
  return true;
}

std::optional<Pages::Chunk> PageTable::create_memory(const Chunk& chunk, Place place) {
  const Exportable exportable{chunk.is_exportable};
  return place == Place::device ? pages_->create(chunk.home.size, exportable)
                                : pages_->create_on_host(chunk.home.size, exportable);
}

// It does all of its job or none.
bool PageTable::map_everywhere(const Chunk& chunk, Pages::Chunk memory) {
  std::size_t count = 0;
  Rollback rollback([&] { unmap_everywhere(chunk, count); });
  while (count <= chunk.other_addresses.size()) {
    const std::uintptr_t start = count == 0 ? chunk.home.start : chunk.other_addresses[count - 1];
    if (!pages_->map(start, chunk.home.size, memory)) return false;
    ++count;
    if (!users_.open({start, chunk.home.size})) return false;
  }
  rollback.commit();
  return true;
}

// At the first `count` of its addresses, which it keeps.
void PageTable::unmap_everywhere(const Chunk& chunk, std::size_t count) noexcept {
  for (std::size_t index = 0; index < std::min(count, 1 + chunk.other_addresses.size()); ++index) {
    pages_->unmap(index == 0 ? chunk.home.start : chunk.other_addresses[index - 1],
                  chunk.home.size);
  }
}

void PageTable::vacate(Range range) noexcept {
  const std::size_t page = pages_->granularity();
  const Range pages = between(round_up(range.start, page), range.end() / page * page);
  if (!pages.empty()) pages_->vacate(pages.start, pages.size);
}

bool PageTable::open_to(PoolLock& lock, Device peer) {
  assert(lock.may_map());
  return lock.unlocked([&] {
    std::vector<AccessList::Mapped> mapped;
    for (const auto& [home, chunk] : addresses_.chunks()) {
      if (chunk->place == Place::nowhere) continue;
      mapped.push_back({home, chunk->home.size});
      for (const auto start : chunk->other_addresses) mapped.push_back({start, chunk->home.size});
    }
    return users_.add(peer, mapped);
  });
}

bool PageTable::map_again(std::uintptr_t start, const ChunkList& chunks) {
  Rollback rollback([&] { unmap(start, chunks); });
  for (std::uintptr_t next = start; const auto& chunk : chunks) {
    chunk->other_addresses.reserve(std::bit_ceil(chunk->other_addresses.size() + 1));
    if (!pages_->map(next, chunk->home.size, chunk->handle)) return false;
    chunk->other_addresses.push_back(std::exchange(next, next + chunk->home.size));
  }
  rollback.commit();
  return true;
}

bool PageTable::create(Range range, const Backing& backing, Chunks& created) {
  for (std::uintptr_t start = range.start; start < range.end(); start += backing.chunk_size) {
    const Range home{start, std::min(backing.chunk_size, range.end() - start)};
    Chunk chunk{.home = home,
                .place = backing.place,
                .is_exportable = backing.exportable == Exportable::yes,
                .is_segment = backing.is_segment};
    const std::optional<Pages::Chunk> handle = create_memory(chunk, backing.place);
    if (!handle) return false;
    Rollback rollback([&] {
      created.erase(start);
      pages_->release(*handle);
    });
    chunk.handle = *handle;
    created.emplace(start, std::make_shared<Chunk>(std::move(chunk)));
    if (!pages_->map(start, home.size, *handle)) return false;
    rollback.commit();
  }
  return true;
}

// It does nothing if the chunk is not mapped there, as when it has been released.
void PageTable::unmap(std::uintptr_t address, Chunk& chunk) noexcept {
  if (std::erase(chunk.other_addresses, address) != 0 && chunk.place != Place::nowhere) {
    pages_->unmap(address, chunk.home.size);
  }
}

void PageTable::unmap(std::uintptr_t start, const ChunkList& chunks) noexcept {
  for (const auto& chunk : chunks) unmap(std::exchange(start, start + chunk->home.size), *chunk);
}

void PageTable::destroy(std::uintptr_t home, Chunk& chunk) noexcept {
  while (!chunk.other_addresses.empty()) unmap(chunk.other_addresses.back(), chunk);
  if (chunk.place == Place::nowhere) return;
  pages_->unmap(home, chunk.home.size);
  pages_->release(chunk.handle);
}

}  // namespace quarry::detail
