#pragma once

// Seeds are fixed, so a check passes or fails for good. A sound generator would fail one of these
// for about one seed in a million.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <vector>

namespace quarry::test {

/// Whether `bin(0)` to `bin(count - 1)` fall evenly into `bins` bins, by Pearson's test.
template <class Bin>
::testing::AssertionResult falls_evenly(std::size_t count, std::size_t bins, Bin bin) {
  std::vector<double> counts(bins);
  for (std::size_t i = 0; i < count; ++i) counts.at(static_cast<std::size_t>(bin(i))) += 1;
  const double expected = static_cast<double>(count) / static_cast<double>(bins);
  double chi_square = 0;
  for (const double seen : counts) chi_square += (seen - expected) * (seen - expected) / expected;
  // Wilson and Hilferty's cube root makes the statistic nearly normal.
  const auto freedom = static_cast<double>(bins - 1);
  const double variance = 2 / (9 * freedom);
  const double z = (std::cbrt(chi_square / freedom) - 1 + variance) / std::sqrt(variance);
  if (std::abs(z) < 5) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "chi-square " << chi_square << " over " << bins << " bins";
}

/// Whether `values` are uniform on [0, 1], by Kolmogorov and Smirnov's test.
inline ::testing::AssertionResult is_uniform(std::vector<double> values) {
  std::ranges::sort(values);
  const auto count = static_cast<double>(values.size());
  double distance = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    distance = std::max(distance, std::abs(values[i] - (static_cast<double>(i) + 0.5) / count));
  }
  const double statistic = distance * std::sqrt(count);
  if (statistic > 0.2 && statistic < 2.7) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "Kolmogorov-Smirnov statistic " << statistic;
}

}  // namespace quarry::test
