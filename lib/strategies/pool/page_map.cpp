#include "strategies/pool/page_map.hpp"

#include <algorithm>
#include <utility>

#include <quarry/error.hpp>

#include "support/rollback.hpp"

namespace quarry::detail {

PageMap::PageMap(std::unique_ptr<Pages> pages, Device device, std::size_t address_bytes,
                 std::size_t chunk, NodeStore& store)
    : pages_(std::move(pages)),
      chunk_(std::max(chunk, pages_->granularity())),
      users_{device},
      unbacked_(store) {
  const std::size_t bytes = round_up(address_bytes, chunk_);
  const std::optional<Pages::Address> start = pages_->reserve_addresses(bytes);
  if (!start) throw OutOfMemory(bytes, "the process has no address space left for another pool");
  home_ = {*start, bytes};
  unbacked_.put(home_);
}

PageMap::~PageMap() {
  while (!aliases_.empty()) shorten_alias(aliases_.begin()->first, 0);
  for (const auto& [start, chunk] : chunks_) {
    pages_->unmap(start, chunk_);
    pages_->release(chunk);
  }
  pages_->free_addresses(home_.start, home_.size);
}

Range PageMap::chunks_within(Range range) const noexcept {
  const std::size_t first = round_up(range.start - home_.start, chunk_);
  const std::size_t last = (range.end() - home_.start) / chunk_ * chunk_;
  return first < last ? Range{home_.start + first, last - first} : Range{};
}

Range PageMap::site_for(std::size_t size, const FreeSet& free) const {
  Range best;
  const auto consider = [&](Range site) {
    if (best.empty() || std::pair(site.size, site.start) < std::pair(best.size, best.start)) {
      best = site;
    }
  };
  for (const Range gap : unbacked_.ranges()) {
    const std::size_t left = free.size_ending_at(gap.start);
    const std::size_t right = free.size_starting_at(gap.end());
    if (left + gap.size + right < size) continue;
    const auto beyond = [&](std::size_t present) {
      return std::clamp(round_up(size - std::min(size, present), chunk_), chunk_, gap.size);
    };
    consider({gap.start, beyond(left)});
    consider({gap.end() - beyond(right), beyond(right)});
  }
  return best;
}

Range PageMap::any_site(std::size_t bytes) const {
  const std::vector<Range> gaps = unbacked_.ranges();
  if (gaps.empty()) return {};
  const Range lowest = std::ranges::min(gaps, {}, &Range::start);
  return {lowest.start, std::min(lowest.size, bytes)};
}

bool PageMap::back(Range site) {
  Range mapped{site.start, 0};
  Rollback rollback([&] { release_chunks(mapped); });
  while (mapped.size < site.size) {
    const std::optional<Pages::Chunk> chunk = pages_->create(chunk_);
    if (!chunk) return false;
    Rollback unmapped([&] {
      chunks_.erase(mapped.end());
      pages_->release(*chunk);
    });
    chunks_.emplace(mapped.end(), *chunk);
    if (!pages_->map(mapped.end(), chunk_, *chunk)) return false;
    unmapped.commit();
    mapped.size += chunk_;
  }
  if (!open(site)) return false;
  rollback.commit();
  unbacked_.carve(site);
  return true;
}

void PageMap::release(Range chunks) noexcept {
  release_chunks(chunks);
  unbacked_.put(chunks);
}

std::optional<Range> PageMap::alias(std::span<const Range> parts) {
  std::size_t bytes = 0;
  for (const Range part : parts) bytes += part.size;
  const std::optional<Pages::Address> start = pages_->reserve_addresses(bytes);
  if (!start) return std::nullopt;

  Range mapped{*start, 0};
  Rollback rollback([&] {
    unmap(mapped);
    pages_->free_addresses(*start, bytes);
  });
  for (const Range part : parts) {
    for (std::uintptr_t chunk = part.start; chunk != part.end(); chunk += chunk_) {
      if (!pages_->map(mapped.end(), chunk_, chunks_.at(chunk))) return std::nullopt;
      mapped.size += chunk_;
    }
  }
  if (!open(mapped)) return std::nullopt;
  aliases_.emplace(mapped.start, Alias{mapped, bytes});
  rollback.commit();
  return mapped;
}

void PageMap::shorten_alias(std::uintptr_t start, std::size_t size) noexcept {
  Alias& alias = aliases_.find(start)->second;
  unmap({start + size, alias.mapped.size - size});
  alias.mapped.size = size;
  if (size != 0) return;
  pages_->free_addresses(start, alias.address_bytes);
  aliases_.erase(start);
}

bool PageMap::open_to(Device peer) {
  if (std::ranges::find(users_, peer) != users_.end()) return true;
  const auto open_chunk = [&](const auto& chunk) {
    return pages_->open_to(peer, chunk.first, chunk_);
  };
  const auto open_alias = [&](const auto& alias) {
    return pages_->open_to(peer, alias.first, alias.second.mapped.size);
  };
  if (!std::ranges::all_of(chunks_, open_chunk) || !std::ranges::all_of(aliases_, open_alias)) {
    return false;
  }
  users_.push_back(peer);
  return true;
}

bool PageMap::open(Range range) {
  return std::ranges::all_of(
      users_, [&](Device user) { return pages_->open_to(user, range.start, range.size); });
}

void PageMap::unmap(Range range) noexcept {
  for (std::uintptr_t start = range.start; start != range.end(); start += chunk_) {
    pages_->unmap(start, chunk_);
  }
}

void PageMap::release_chunks(Range range) noexcept {
  unmap(range);
  for (std::uintptr_t start = range.start; start != range.end(); start += chunk_) {
    pages_->release(chunks_.extract(start).mapped());
  }
}

}  // namespace quarry::detail
