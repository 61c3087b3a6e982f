#include "pool/growth.hpp"

#include <algorithm>

namespace quarry::detail {
namespace {

/// The host's pages cost nothing until they are touched, so a laptop can replay a large GPU's
/// trace.
constexpr std::size_t least_host_addresses = 256 * gib;

}  // namespace

Growth::Growth(Device device, AddressMap& addresses, Mapper& mapper, ReservedCounter& reserved,
               Heap& shared)
    : addresses_(addresses),
      mapper_(mapper),
      reserved_(reserved),
      shared_(shared),
      device_bytes_(device.memory().total_bytes),
      most_addresses_(std::max(policy.addresses_per_device * device_bytes_,
                               device.is_host() ? least_host_addresses : 0)) {}

Growth::~Growth() {
  mapper_.release(addresses_.chunks());
  for (const auto& [range, classes] : addresses_.regions()) mapper_.unmap({}, range);
}

bool Growth::could_hold(std::size_t total, std::size_t block) const noexcept {
  return block <= device_bytes_ &&
         total <= std::min(reserved_.limit().value_or(total), most_addresses_);
}

AddressMap::Site Growth::site_for(const Request& request, std::size_t size) {
  // Streams of different threads grow in different places, so that each one's free ranges join.
  const Growing& last = last_growth_[request.size_class];
  const std::array ends{request.cache.growth_ends[request.size_class],
                        last.thread == ThreadSlot::mine() ? last.end : 0};
  const auto find = [&] {
    return addresses_.site_for(size, request.own(), reserved_.bytes(), ends);
  };
  if (const auto site = find(); !site.gap.empty()) return site;
  // A region is kept for good, so it is not added for a block that an alias can make of the gaps.
  if (addresses_.unbacked().bytes() >= size || addresses_.is_full()) return {.missing = size};

  const std::size_t page = addresses_.page();
  const std::size_t limit = std::min(reserved_.limit().value_or(most_addresses_), most_addresses_);
  const std::size_t least = round_up(std::max(size, reserved_.bytes() / 2), page) + page;
  const Range region = mapper_.reserve_addresses(
      least, std::min(policy.addresses_per_limit * limit, most_addresses_), page);
  if (region.empty()) return {.missing = size};
  Rollback rollback([&] { mapper_.unmap({}, region); });
  addresses_.add_region(region);
  rollback.commit();
  return find();
}

Range Growth::grow(Request& request, const AddressMap::Site& site, std::size_t one_block) {
  is_at_limit = true;
  if (site.gap.empty() || site.missing > reserved_.room()) return {};
  const std::size_t page = addresses_.page();
  const std::size_t reserved = reserved_.bytes();
  const std::size_t chunk =
      std::max(page, policy.chunk_size(request.size, reserved + site.missing, reserved_.limit()));
  const std::size_t room = std::min(reserved_.room() / page * page, site.gap.size);
  const std::size_t largest =
      std::max(chunk, std::min(round_up(one_block, page), policy.most_chunk));

  auto put_back = site.remove_sides_from(request.own());
  Range added;
  Chunks chunks;
  const auto create = [&](std::size_t bytes) {
    added = site.place(bytes);
    return reserved_.obtain(bytes,
                            [&] { return !(chunks = mapper_.create(added, largest)).empty(); });
  };
  const std::size_t wanted = std::max(site.missing, std::min(chunk, room));
  if (!request.unlocked(
          [&] { return create(wanted) || (wanted > site.missing && create(site.missing)); })) {
    return {};
  }
  put_back.commit();
  is_at_limit = false;
  chunks_created += chunks.size();
  addresses_.add_chunks(chunks, site, added, request.size_class);
  last_growth_[request.size_class] = {ThreadSlot::mine(), added.end()};
  request.cache.growth_ends[request.size_class] = added.end();
  log(Level::debug, "pool grew by ", added.size, " bytes to ", reserved_.bytes());
  return site.hole_around(added);
}

bool Growth::add_chunks(Request& request, std::size_t bytes, std::size_t one_block) {
  if (bytes > reserved_.room()) {
    is_at_limit = true;
    return false;
  }
  const std::size_t goal = reserved_.bytes() + bytes;
  while (reserved_.bytes() < goal) {
    const std::size_t lacking = round_up(goal - reserved_.bytes(), addresses_.page());
    AddressMap::Site site = site_for(request, lacking);
    if (site.gap.empty() && !addresses_.unbacked().empty()) {
      site = site_for(request, addresses_.unbacked().largest());
    }
    site.missing = std::min(lacking, site.gap.size);  // The free ranges beside it do not count.
    const Range hole = grow(request, site, one_block);
    if (hole.empty()) return false;
    request.own().put(hole);
  }
  return true;
}

void Growth::take_free_chunks(std::size_t most, const std::set<std::uintptr_t>& still_mapped,
                              Chunks& taken) {
  std::size_t bytes = 0;
  const std::size_t excess = reserved_.bytes() - std::min(reserved_.bytes(), most);
  std::vector<Range> ranges = shared_.large_ranges();
  std::ranges::sort(ranges, std::greater(), &Range::size);
  for (const Range range : ranges) {
    // From the last chunk down, so that what is left of the range keeps its start.
    const Range chunks = addresses_.whole_chunks(range, excess - std::min(excess, bytes));
    for (std::uintptr_t end = chunks.end(); end != chunks.start;) {
      const auto last = std::prev(addresses_.chunks().lower_bound(end));
      const Range chunk{last->first, last->second.size};
      end = chunk.start;
      if (still_mapped.contains(chunk.start)) continue;
      shared_.of_class(addresses_.class_at(range.start)).carve(range.start, chunk);
      addresses_.remove_chunks(chunk, taken);
      bytes += chunk.size;
    }
  }
}

void Growth::release(const Chunks& chunks) noexcept {
  mapper_.release(chunks);
  for (const auto& [start, chunk] : chunks) reserved_.unreserve(chunk.size);
}

}  // namespace quarry::detail
