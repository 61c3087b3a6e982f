#include "pool/mapper.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "support/rollback.hpp"

namespace quarry::detail {

std::size_t Mapper::address_share() {
  rlimit allowed{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &allowed);
  std::size_t used_pages = 0;
  if (allowed.rlim_cur != RLIM_INFINITY) std::ifstream("/proc/self/statm") >> used_pages;
  const std::size_t used = std::min<std::size_t>(used_pages * getpagesize(), allowed.rlim_cur);
  return (allowed.rlim_cur - used) / policy.address_shares;
}

Range Mapper::reserve_addresses(std::size_t least, std::size_t wanted, std::size_t page) {
  for (wanted = std::min(wanted, address_share());; wanted /= 2) {
    const std::size_t bytes = std::max(least, round_up(wanted, page));
    if (const auto start = pages_->reserve_addresses(bytes)) return {*start, bytes};
    if (bytes == least) break;
  }
  lacked_addresses = true;
  return {};
}

Chunks Mapper::create(Range range, std::size_t chunk_size) {
  Chunks chunks;
  Rollback release_all([&] { release(chunks); });
  for (std::uintptr_t start = range.start; start < range.end(); start += chunk_size) {
    const std::size_t size = std::min(chunk_size, range.end() - start);
    const std::optional<Pages::Chunk> handle = pages_->create(size);
    if (!handle) return {};
    Rollback release_this([&] {
      chunks.erase(start);
      pages_->release(*handle);
    });
    chunks.emplace(start, Chunk{size, *handle});
    if (!pages_->map(start, size, *handle)) return {};
    release_this.commit();
  }
  if (!open(range)) return {};
  release_all.commit();
  return chunks;
}

void Mapper::release(const Chunks& chunks) noexcept {
  for (const auto& [start, chunk] : chunks) {
    pages_->unmap(start, chunk.size);
    pages_->release(chunk.handle);
  }
}

bool Mapper::map_again(std::uintptr_t start, std::span<const Range> homes, const Chunks& chunks) {
  Range mapped{start, 0};
  Rollback rollback([&] { unmap(mapped); });
  for (const Range home : homes) {
    if (!pages_->map(mapped.end(), home.size, chunks.at(home.start).handle)) return false;
    mapped.size += home.size;
  }
  if (!open(mapped)) return false;
  rollback.commit();
  moved_bytes += mapped.size;
  chunks_moved += homes.size();
  return true;
}

void Mapper::unmap(Range mapped, Range addresses) noexcept {
  if (!mapped.empty()) pages_->unmap(mapped.start, mapped.size);
  if (!addresses.empty()) pages_->free_addresses(addresses.start, addresses.size);
}

bool Mapper::open_to(Device peer, std::span<const Range> mapped) {
  if (std::ranges::find(users_, peer) != users_.end()) return true;
  for (const Range range : mapped) {
    if (!pages_->open_to(peer, range.start, range.size)) return false;
  }
  users_.push_back(peer);
  return true;
}

bool Mapper::open(Range range) {
  return std::ranges::all_of(
      users_, [&](Device user) { return pages_->open_to(user, range.start, range.size); });
}

}  // namespace quarry::detail
