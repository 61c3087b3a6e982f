#include "pool/placement/address_map.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace quarry::detail {

void AddressMap::add_region(Range range) {
  regions_.at(region_count_) = {
      range, std::make_unique_for_overwrite<std::uint8_t[]>(range.size / page())};
  ++region_count_;
  // The last page stays unbacked, so that no range runs on into another region.
  unbacked_.put({range.start, range.size - page()});
}

AddressMap::Site AddressMap::site_for(std::size_t size, const FreeSet& free, std::size_t small_gap,
                                      std::span<const std::uintptr_t> ends) const {
  Site best;
  std::tuple<std::size_t, std::size_t> best_cost{FreeSet::all, 0};
  for (const Range gap : unbacked_.ranges()) {
    Site site{gap.start, gap, free.size_ending_at(gap.start), free.size_starting_at(gap.end())};
    if (site.left + gap.size + site.right < size) continue;
    const std::size_t present = std::max(site.left, site.right);
    site.missing = std::clamp(round_up(size - std::min(size, present), page()), page(), gap.size);
    if (site.missing < gap.size) (site.left == present ? site.right : site.left) = 0;

    const bool is_small = gap.size <= small_gap;
    const auto end = std::ranges::find(ends, gap.start);
    const std::tuple cost{site.missing, is_small            ? 0
                                        : end != ends.end() ? 1 + (end - ends.begin())
                                                            : FreeSet::all - gap.size};
    if (cost >= best_cost) continue;
    if (present == 0 && !is_small && end == ends.end() && entry_for(gap.start - 1) != nullptr) {
      const std::size_t skipped = (gap.size - site.missing) / 2 / page() * page();
      site.gap = {gap.start + skipped, gap.size - skipped};
    }
    best = site;
    best_cost = cost;
  }
  return best;
}

AddressMap::Site AddressMap::site_after(Range free, std::size_t size) const noexcept {
  const Range gap{free.end(), unbacked_.size_starting_at(free.end())};
  const std::size_t missing = round_up(size - free.size, page());
  return missing <= gap.size ? Site{gap.start, gap, free.size, 0, missing} : Site{};
}

void AddressMap::add_chunks(Chunks& added, const Site& site, Range range,
                            unsigned size_class) noexcept {
  unbacked_.carve(site.whole_gap_start, range);
  chunks_.merge(added);
  set_class(range, size_class);
}

void AddressMap::move_chunks(const NewHomes& new_homes, const Site& site, Range range,
                             unsigned size_class) noexcept {
  Chunks moved;
  for (const auto& [from, to] : new_homes) {
    Chunks::node_type chunk = chunks_.extract(from);
    chunk.key() = to;
    moved.insert(std::move(chunk));
  }
  add_chunks(moved, site, range, size_class);
}

void AddressMap::remove_chunks(Range range, Chunks& removed) noexcept {
  for (auto next = chunks_.find(range.start); next != chunks_.end() && next->first < range.end();) {
    removed.insert(chunks_.extract(next++));
  }
  unbacked_.put(range);
}

Range AddressMap::whole_chunks(Range range, std::size_t most) const noexcept {
  Range whole;
  for (auto next = chunks_.lower_bound(range.start); next != chunks_.end(); ++next) {
    if (whole.size >= most || next->first + next->second.size > range.end()) break;
    if (whole.empty()) whole.start = next->first;
    whole.size += next->second.size;
  }
  return whole;
}

void AddressMap::set_class(Range chunks, unsigned size_class) noexcept {
  std::fill_n(entry_for(chunks.start), chunks.size / page(), static_cast<std::uint8_t>(size_class));
}

}  // namespace quarry::detail
