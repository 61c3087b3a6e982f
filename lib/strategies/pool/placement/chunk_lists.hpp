#pragma once

// Lists of chunks, by their home addresses, in the order in which an alias maps them.

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "strategies/pool/placement/address_map.hpp"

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

/// How many of the first `size` bytes are free, up to the first chunk that is not.
inline std::size_t free_prefix(std::span<const Range> homes, std::size_t size,
                               std::span<const Range> free) {
  return for_each_piece(homes, size, [&](Range piece) { return range_around(free, piece); });
}

/// Adds whole chunks of `free` that are not in `homes` yet, until they hold `size` bytes. Returns
/// how many bytes it added. The largest ranges come first, being likely to be free together again.
inline std::size_t add_free_chunks(std::vector<Range>& homes, std::size_t size,
                                   std::vector<Range> free, const AddressMap& addresses) {
  std::vector<Range> present = homes;
  std::ranges::sort(present, {}, &Range::start);
  std::ranges::sort(free, std::greater(), &Range::size);
  std::size_t added = 0;
  for (Range rest : free) {
    while (added < size) {
      const Range home = addresses.whole_chunks(rest, 1);
      if (home.empty()) break;
      rest = {home.end(), rest.end() - home.end()};
      if (range_around(present, home) == nullptr) added += homes.emplace_back(home).size;
    }
  }
  return added;
}

}  // namespace quarry::detail
