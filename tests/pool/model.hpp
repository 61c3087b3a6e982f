#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <vector>

#include "pool/placement/range.hpp"

namespace quarry::detail {

inline void PrintTo(const Range& range, std::ostream* out) {
  *out << range.start << '+' << range.size;
}

/// The plainest heap there is: a flag for each granule.
class ModelHeap {
 public:
  static constexpr std::uintptr_t base = std::uintptr_t{1} << 40U;

  explicit ModelHeap(std::size_t bytes) : is_free_(bytes / granule, 0) {}

  /// Marks a range free or taken. False if any of it already was, or lies outside.
  [[nodiscard]] bool flip(Range range, bool free) {
    if (range.start < base || range.start % granule != 0) return false;
    const std::size_t first = (range.start - base) / granule;
    const std::size_t last = first + range.size / granule;
    if (last > is_free_.size()) return false;
    const auto begin = is_free_.begin() + static_cast<std::ptrdiff_t>(first);
    const auto end = is_free_.begin() + static_cast<std::ptrdiff_t>(last);
    if (std::find(begin, end, static_cast<char>(free)) != end) return false;
    std::fill(begin, end, static_cast<char>(free));
    return true;
  }

  /// The longest runs of free granules, by address.
  [[nodiscard]] std::vector<Range> holes() const {
    std::vector<Range> holes;
    for (std::size_t index = 0; index < is_free_.size(); ++index) {
      if (is_free_[index] == 0) continue;
      const std::uintptr_t address = base + index * granule;
      if (holes.empty() || holes.back().end() != address) holes.push_back({address, 0});
      holes.back().size += granule;
    }
    return holes;
  }

 private:
  std::vector<char> is_free_;
};

/// Removes and returns a random element.
template <class T, class Random>
T pop_any(std::vector<T>& items, Random& random) {
  std::swap(items[random() % items.size()], items.back());
  const T item = items.back();
  items.pop_back();
  return item;
}

}  // namespace quarry::detail
