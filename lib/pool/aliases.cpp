#include "pool/aliases.hpp"

#include <algorithm>

#include "pool/placement/chunk_lists.hpp"

namespace quarry::detail {
namespace {

// An alias ends with a whole chunk, and so may map up to this much more than its block.
std::size_t largest_chunk(std::size_t reserved) { return std::min(policy.most_chunk, reserved); }

}  // namespace

Aliases::~Aliases() {
  for (const Alias& alias : aliases_) mapper_.unmap(alias.mapped_range(), alias.addresses);
}

std::size_t Aliases::chunk_bytes_in(const Heap& heap) const {
  std::size_t bytes = 0;
  for (const Range range : heap.large_ranges()) bytes += addresses_.whole_chunks(range).size;
  return bytes;
}

std::uintptr_t Aliases::reuse(Request& request) {
  if (aliases_.empty() || request.size <= addresses_.page()) return 0;
  const std::vector<Range> free = request.cache.heap.large_ranges();
  for (Alias& alias : aliases_) {
    if (alias.block != 0 || alias.offset != 0 || alias.mapped < request.size) continue;
    if (!are_free(alias.homes, request.size, free)) continue;
    occupy(alias.homes, request, free);
    alias.block = request.size;
    return alias.addresses.start;
  }
  return 0;
}

// The longest idle alias that is free to its end, and so leaves the least to be mapped.
Aliases::Alias* Aliases::choose_to_extend(std::size_t size, std::span<const Range> free,
                                          std::size_t reserved) {
  Alias* best = nullptr;
  for (Alias& alias : aliases_) {
    if (alias.block != 0 || alias.offset != 0 || alias.mapped >= size) continue;
    if (alias.addresses.size < size + largest_chunk(reserved)) continue;
    if (best != nullptr && alias.mapped <= best->mapped) continue;
    if (are_free(alias.homes, alias.mapped, free)) best = &alias;
  }
  return best;
}

std::uintptr_t Aliases::make(Request& request, std::size_t reserved) {
  if (const std::uintptr_t start = reuse(request)) return start;
  const std::size_t size = request.size;
  const std::vector<Range> free = request.cache.heap.large_ranges();
  Alias* alias = choose_to_extend(size, free, reserved);
  std::vector<Range> homes = alias != nullptr ? alias->homes : std::vector<Range>();
  const std::size_t kept_count = homes.size();
  const std::size_t kept = total_size(homes);
  const std::size_t total = kept + add_free_chunks(homes, size - kept, free, addresses_);
  if (total < size) return 0;

  if (alias == nullptr) {
    aliases_.reserve(aliases_.size() + 1);
    const Range addresses = reserve_addresses(total, reserved);
    if (addresses.empty()) return 0;
    alias = &aliases_.emplace_back(addresses);
  }
  occupy(homes, request, free);
  *alias = {alias->addresses, std::move(homes), total, size, alias->last_use};
  Rollback rollback([&] {
    this->free(alias->addresses.start, request.cache.heap, alias->last_use);
    shorten(*alias, kept);
  });
  const std::span added = std::span(alias->homes).subspan(kept_count);
  const bool is_mapped = request.unlocked(
      [&] { return mapper_.map_again(alias->addresses.start + kept, added, addresses_.chunks()); });
  if (!is_mapped) return 0;
  rollback.commit();
  rules_.note_move(added.size());
  log(Level::debug, "pool mapped ", total - kept, " bytes again, for a block of ", size);
  return alias->addresses.start;
}

Range Aliases::reserve_addresses(std::size_t mapped, std::size_t reserved) {
  const std::size_t room = policy.alias_room_factor * mapped + largest_chunk(reserved);
  return mapper_.reserve_addresses(mapped, room, addresses_.page());
}

void Aliases::occupy(std::span<const Range> homes, Request& request, std::span<const Range> free) {
  std::vector<Range> runs;
  for_each_run(homes, request.size, addresses_, [&](Range run) {
    runs.push_back(run);
    mapper_.pages().vacate(run.start, run.size / addresses_.page() * addresses_.page());
  });
  request.cache.heap.carve(std::move(runs), free);
}

void Aliases::change_homes(const NewHomes& new_homes) noexcept {
  for (Alias& alias : aliases_) {
    for (Range& home : alias.homes) {
      const auto moved = new_homes.find(home.start);
      if (moved != new_homes.end()) home.start = moved->second;
    }
  }
}

// The number of aliases, if none has the address.
std::size_t Aliases::index_of(std::uintptr_t address) const noexcept {
  const auto has_it = [&](const Alias& alias) { return alias.addresses.contains(address); };
  return std::ranges::find_if(aliases_, has_it) - aliases_.begin();
}

void Aliases::free(std::uintptr_t start, Heap& heap, PendingWork last_use) noexcept {
  const std::size_t index = index_of(start);
  if (index == aliases_.size()) return;
  Alias& alias = aliases_[index];
  std::size_t skipped = alias.offset;
  for_each_run(alias.homes, alias.offset + alias.block, addresses_,
               [&](Range run) { heap.put(run.after(std::exchange(skipped, 0))); });
  mark_idle(alias, std::move(last_use));
}

void Aliases::mark_idle(Alias& alias, PendingWork last_use) noexcept {
  mapper_.pages().vacate(alias.addresses.start, alias.mapped);
  alias.block = 0;
  // Each use of an alias is ordered after the one before, since they share its first chunk.
  alias.last_use = std::move(last_use);
  alias.freed_at = remappings_;
}

// Drops the chunks past the first `bytes`, and returns the addresses to unmap.
Range Aliases::shorten(Alias& alias, std::size_t bytes) noexcept {
  const std::size_t before = alias.mapped;
  while (!alias.homes.empty() && alias.mapped - alias.homes.back().size >= bytes) {
    alias.mapped -= alias.homes.back().size;
    alias.homes.pop_back();
  }
  return {alias.addresses.start + alias.mapped, before - alias.mapped};
}

// Within the bounds, only one that has long been idle in a program that is no loop. Past them, the
// oldest whose work has finished; and far past them, the oldest of all.
std::vector<Aliases::Alias>::iterator Aliases::choose_to_retire(std::size_t reserved) {
  std::vector<std::vector<Alias>::iterator> idle;
  std::size_t mapped = 0;
  std::size_t addresses = 0;
  for (auto alias = aliases_.begin(); alias != aliases_.end(); ++alias) {
    if (alias->block != 0) continue;
    idle.push_back(alias);
    mapped += alias->mapped;
    addresses += alias->addresses.size;
  }
  const std::size_t most_addresses = policy.idle_alias_shares * Mapper::address_share();
  const auto are_within = [&](std::size_t factor) {
    return idle.size() <= factor * policy.idle_aliases &&
           mapped <= factor * policy.idle_alias_factor * reserved &&
           addresses <= factor * most_addresses;
  };
  if (are_within(1) && pay_off()) return aliases_.end();
  std::ranges::sort(idle, {}, &Alias::freed_at);
  if (are_within(1)) {
    std::erase_if(
        idle, [&](auto alias) { return remappings_ - alias->freed_at < policy.idle_remappings; });
  } else if (pay_off()) {
    next_trial_ = remappings_ + policy.remappings_without_aliases;
  }
  const auto finished = std::ranges::find_if(idle, &Alias::is_finished);
  if (finished != idle.end()) return *finished;
  return are_within(policy.busy_alias_factor) ? aliases_.end() : idle.front();
}

bool Aliases::retire_some(Request& request, std::size_t reserved) {
  ++remappings_;
  for (int step = 0; step < 2; ++step) {
    const auto oldest = choose_to_retire(reserved);
    if (oldest == aliases_.end()) break;
    if (!oldest->is_finished()) {
      request.awaited = oldest->last_use;
      return step != 0;
    }
    const Alias retired = std::move(*oldest);
    aliases_.erase(oldest);
    request.unlocked([&] { mapper_.unmap(retired.mapped_range(), retired.addresses); });
  }
  return true;
}

void Aliases::list_pending_work(std::vector<PendingWork>& pending) const {
  for (const Alias& alias : aliases_) {
    if (alias.has_unused_chunks()) pending.push_back(alias.last_use);
  }
}

void Aliases::take_finished(std::vector<UnusedMapping>& unused) {
  unused.reserve(unused.size() + aliases_.size());
  const Rollback forget(
      [&] { std::erase_if(aliases_, [](const Alias& alias) { return alias.addresses.empty(); }); });
  for (Alias& alias : aliases_) {
    if (!alias.has_unused_chunks() || !alias.is_finished()) continue;
    if (alias.block != 0) {
      unused.push_back({shorten(alias, alias.offset + alias.block)});
    } else {
      unused.push_back({alias.mapped_range(), std::exchange(alias.addresses, {})});
    }
  }
}

std::set<std::uintptr_t> Aliases::homes() const {
  std::set<std::uintptr_t> starts;
  for (const Alias& alias : aliases_) {
    for (const Range home : alias.homes) starts.insert(home.start);
  }
  return starts;
}

void Aliases::list_mapped(std::vector<Range>& mapped) const {
  for (const Alias& alias : aliases_) {
    if (alias.mapped != 0) mapped.push_back(alias.mapped_range());
  }
}

}  // namespace quarry::detail
