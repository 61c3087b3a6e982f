#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace quarry::test {

/// The `count` values `first`, `first + 1` and so on.
template <class T = int>
std::vector<T> counting(std::size_t count, T first = 0) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

}  // namespace quarry::test
