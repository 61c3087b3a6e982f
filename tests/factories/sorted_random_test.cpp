#include <cuda_fp16.h>

#include <cstdint>
#include <limits>

#include <numbers>

#include "factories/fixture.hpp"
#include "factories/statistics.hpp"

namespace quarry::test {
namespace {

constexpr std::size_t many = 300'000;

class SortedRandom : public WithContext {
 protected:
  template <class T>
  void expect_sorted_within(T min, T max) {
    for (const std::size_t count : awkward_counts) {
      const auto values = ctx().sorted_random(count, min, max, count).to_host();
      ASSERT_EQ(values.size(), count);
      EXPECT_TRUE(std::is_sorted(values.begin(), values.end())) << count;
      EXPECT_TRUE(values.front() >= min);
      EXPECT_TRUE(Real<T> ? values.back() < max : values.back() <= max);
    }
  }
};

TEST_P(SortedRandom, ValuesAreInOrderAndInRange) {
  expect_sorted_within<std::int8_t>(-128, 127);
  expect_sorted_within<std::uint16_t>(7, 999);
  expect_sorted_within(-5, 1'000'000'000);
  expect_sorted_within(std::numeric_limits<long>::min(), std::numeric_limits<long>::max());
  expect_sorted_within(-1.0F, 1.0F);
  expect_sorted_within(1.0F, 1.000001F);
  expect_sorted_within(-1e308, 1e308);
  expect_sorted_within<__half>(-2.0F, 3.0F);
}

TEST_P(SortedRandom, ValuesAreUniform) {
  EXPECT_TRUE(is_uniform(ctx().sorted_random(many, 0.0, 1.0, 1).to_host()));
  const auto keys = ctx().sorted_random<std::uint32_t>(many, 0, 999, 2).to_host();
  EXPECT_TRUE(falls_evenly(many, 1'000, [&](std::size_t i) { return keys[i]; }));
}

TEST_P(SortedRandom, TheLowBitsOfWideValuesAreEven) {
  for (const std::uint64_t max : {(3ULL << 62U) - 1, ~0ULL}) {
    for (const std::size_t count : {std::size_t{4'000}, many}) {
      const auto values = ctx().sorted_random<std::uint64_t>(count, 0, max, 3).to_host();
      EXPECT_TRUE(falls_evenly(count, 48, [&](std::size_t i) { return values[i] % 48; }));
    }
  }
}

TEST_P(SortedRandom, GapsAreExponentialAndIndependent) {
  const auto values = ctx().sorted_random(many + 1, 0.0, 1.0, 4).to_host();
  std::vector<double> ranks(many);
  for (std::size_t i = 0; i < many; ++i) {
    ranks[i] = -std::expm1((values[i] - values[i + 1]) * (many + 1));
  }
  EXPECT_TRUE(is_uniform(ranks));
  EXPECT_TRUE(falls_evenly(many / 2, 64, [&](std::size_t i) {
    return std::floor(ranks[2 * i] * 8) * 8 + std::floor(ranks[2 * i + 1] * 8);
  }));
  std::vector<double> between_tiles;
  for (std::size_t i = 4'095; i < many; i += 4'096) between_tiles.push_back(ranks[i]);
  EXPECT_TRUE(is_uniform(between_tiles));
}

TEST_P(SortedRandom, DuplicatesAreAsCommonAsAmongIndependentDraws) {
  for (const std::uint64_t choices : {many, 100 * many, std::size_t{1} << 50U}) {
    auto values = ctx().sorted_random<std::uint64_t>(many, 1, choices, 5).to_host();
    const auto duplicates = static_cast<double>(std::ranges::unique(values).size());
    const auto bins = static_cast<double>(choices);
    const double expected = many + bins * std::expm1(many * std::log1p(-1 / bins));
    EXPECT_NEAR(duplicates, expected, 5 * std::sqrt(std::abs(expected)) + 0.5) << choices;
  }
}

// Evenly spread values with jitter would pass many of the tests above, but not these two.
TEST_P(SortedRandom, TheExtremesVaryWithTheSeedAsTheyShould) {
  for (const std::size_t count : {1, 5, 4'096, 4'097}) {
    std::vector<double> least;
    std::vector<double> greatest;
    for (std::uint64_t seed = 0; seed < 500; ++seed) {
      const auto values = ctx().sorted_random(count, 0.0, 1.0, seed).to_host();
      least.push_back(std::pow(1 - values.front(), count));
      greatest.push_back(std::pow(values.back(), count));
    }
    EXPECT_TRUE(is_uniform(least)) << count;
    EXPECT_TRUE(is_uniform(greatest)) << count;
  }
}

TEST_P(SortedRandom, TheMiddleVariesWithTheSeedAsItShould) {
  constexpr std::size_t count = 13'000;
  constexpr std::size_t rank = 8'192;
  constexpr double mean = rank / (count + 1.0);
  const double deviation = std::sqrt(mean * (1 - mean) / (count + 2));
  std::vector<double> ranks;
  for (std::uint64_t seed = 0; seed < 1'000; ++seed) {
    const double value = ctx().sorted_random(count, 0.0, 1.0, seed).to_host()[rank - 1];
    ranks.push_back(std::erfc((mean - value) / deviation / std::numbers::sqrt2) / 2);
  }
  EXPECT_TRUE(is_uniform(ranks));
}

QUARRY_RUN_ON_EACH_DEVICE(SortedRandom);

}  // namespace
}  // namespace quarry::test
