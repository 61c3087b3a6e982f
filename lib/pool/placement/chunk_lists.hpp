#pragma once

// Lists of chunks, by their home addresses, in the order in which they are mapped.

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "pool/placement/address_map.hpp"

namespace quarry::detail {

/// The range of `free`, which is sorted by address, that holds all of `part`; or null.
inline const Range* range_around(std::span<const Range> free, Range part) {
  const auto after = std::ranges::upper_bound(free, part.start, {}, &Range::start);
  return after != free.begin() && part.end() <= after[-1].end() ? &after[-1] : nullptr;
}

/// Calls `visit` with the home addresses of the first `size` bytes, for as long as it returns true.
/// Returns how many bytes it got through.
template <class Visit>
std::size_t for_each_piece(std::span<const Range> homes, std::size_t size, const Visit& visit) {
  std::size_t done = 0;
  for (const Range home : homes) {
    const Range piece{home.start, std::min(home.size, size - done)};
    if (piece.empty() || !visit(piece)) break;
    done += piece.size;
  }
  return done;
}

/// Calls `visit` with the home addresses of the first `size` bytes. Chunks of one class that follow
/// each other at home are one range.
template <class Visit>
void for_each_run(std::span<const Range> homes, std::size_t size, const AddressMap& addresses,
                  const Visit& visit) {
  Range run;
  for_each_piece(homes, size, [&](Range piece) {
    if (piece.start == run.end() &&
        addresses.class_at(piece.start) == addresses.class_at(run.start)) {
      run.size += piece.size;
    } else if (const Range before = std::exchange(run, piece); !before.empty()) {
      visit(before);
    }
    return true;
  });
  if (!run.empty()) visit(run);
}

inline std::size_t total_size(std::span<const Range> ranges) noexcept {
  std::size_t size = 0;
  for (const Range range : ranges) size += range.size;
  return size;
}

/// Whether the first `size` bytes are all there, and free.
inline bool are_free(std::span<const Range> homes, std::size_t size, std::span<const Range> free) {
  return size ==
         for_each_piece(homes, size, [&](Range piece) { return range_around(free, piece); });
}

/// Calls `visit` with each whole chunk in `range`, for as long as it returns true.
template <class Visit>
void for_each_chunk(Range range, const AddressMap& addresses, const Visit& visit) {
  for (Range home; !(home = addresses.whole_chunks(range, 1)).empty() && visit(home);) {
    range = {home.end(), range.end() - home.end()};
  }
}

/// Adds whole chunks of `free` that are not in `homes` yet, until they hold `size` bytes. Returns
/// how many bytes it added. The largest ranges come first, being likely to be free together again.
inline std::size_t add_free_chunks(std::vector<Range>& homes, std::size_t size,
                                   std::vector<Range> free, const AddressMap& addresses) {
  std::vector<Range> present = homes;
  std::ranges::sort(present, {}, &Range::start);
  std::ranges::sort(free, std::greater(), &Range::size);
  std::size_t added = 0;
  for (auto range = free.begin(); range != free.end() && added < size; ++range) {
    for_each_chunk(*range, addresses, [&](Range home) {
      if (range_around(present, home) == nullptr) added += homes.emplace_back(home).size;
      return added < size;
    });
  }
  return added;
}

/// Whole chunks of `free` that fit into the site's gap, as many as back what is missing there.
/// Large chunks come first, since each takes as long to map, and then those of the smallest ranges,
/// which are of the least use where they are.
inline std::vector<Range> chunks_to_move(const AddressMap::Site& site, std::vector<Range> free,
                                         const AddressMap& addresses) {
  std::ranges::sort(free, {}, &Range::size);
  std::multimap<std::size_t, Range, std::greater<>> by_useful_size;
  for (const Range range : free) {
    if (std::ranges::count(site.sides(), range) != 0) continue;
    for_each_chunk(range, addresses, [&](Range home) {
      by_useful_size.emplace(std::bit_floor(std::min(home.size, site.missing)), home);
      return true;
    });
  }
  std::vector<Range> chosen;
  std::size_t bytes = 0;
  for (const auto& [useful_size, chunk] : by_useful_size) {
    if (bytes >= site.missing) break;
    if (bytes + chunk.size <= site.gap.size) bytes += chosen.emplace_back(chunk).size;
  }
  return chosen;
}

}  // namespace quarry::detail
