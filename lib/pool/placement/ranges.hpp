#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "pool/placement/range.hpp"

namespace quarry::detail {

/// The same addresses, in ranges that are sorted and apart.
inline std::vector<Range> joined(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::start);
  std::vector<Range> result;
  for (const Range range : ranges) {
    if (result.empty() || result.back().end() < range.start) result.push_back(range);
    result.back() = between(result.back().start, std::max(result.back().end(), range.end()));
  }
  return result;
}

/// Calls `visit` with each part of `range` that is in none of the `joined` `others`, in order.
template <class Visit>
void for_each_part_outside(Range range, std::span<const Range> others, const Visit& visit) {
  auto next = std::ranges::upper_bound(others, range.start, {}, &Range::end);
  for (; next != others.end() && next->start < range.end(); ++next) {
    if (range.start < next->start) visit(between(range.start, next->start));
    range = between(next->end(), range.end());
  }
  if (!range.empty()) visit(range);
}

}  // namespace quarry::detail
