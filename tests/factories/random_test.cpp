#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <numbers>

#include "factories/fixture.hpp"
#include "factories/philox_reference.hpp"
#include "factories/statistics.hpp"
#include "harness/child.hpp"

namespace quarry::test {
namespace {

constexpr std::size_t many = 200'000;
constexpr std::uint64_t seed = 0x1234'5678'9abc'def0;

class RandomFactories : public WithContext {
 protected:
  /// Looks at the values' high and low ends, alone and beside their neighbours'.
  template <class T>
  void expect_even(T min, T max, std::uint64_t bins) {
    const auto values = ctx().random(many, min, max, seed).to_host();
    ASSERT_GE(std::ranges::min(values), min);
    ASSERT_LE(std::ranges::max(values), max);
    const auto offset = [&](T value) {
      return static_cast<std::uint64_t>(+value) - static_cast<std::uint64_t>(+min);
    };
    const auto low = [&](std::size_t i) { return offset(values[i]) % bins; };
    const auto high = [&](std::size_t i) { return offset(values[i]) / (offset(max) / bins + 1); };
    EXPECT_TRUE(falls_evenly(many, bins, low)) << +max;
    EXPECT_TRUE(falls_evenly(many, bins, high)) << +max;
    for (std::size_t apart = 1; apart < 4; ++apart) {
      EXPECT_TRUE(falls_evenly(many / 4, bins * bins, [&](std::size_t i) {
        return low(4 * i) * bins + high(4 * i + apart);
      })) << +max;
    }
  }

  /// The range is cut into `bins` parts at values that T can hold.
  template <class T>
  void expect_even_reals(double min, double max, std::size_t bins) {
    const auto values = ctx().random(many, T(min), T(max), seed).to_host();
    const long double width = (static_cast<long double>(max) - min) / bins;
    EXPECT_TRUE(falls_evenly(many, bins,
                             [&](std::size_t i) {
                               const long double value = static_cast<double>(values[i]);
                               return value < min ? bins
                                                  : static_cast<std::size_t>((value - min) / width);
                             }))
        << min << " to " << max;
  }

  template <class T>
  void expect_same_as_on_host(T min, T max) {
    const Context host = Context::host();
    EXPECT_TRUE(same_bits(ctx().random(many + 3, min, max, seed).to_host(),
                          host.random(many + 3, min, max, seed).to_host()));
    EXPECT_TRUE(same_bits(ctx().sorted_random(many + 3, min, max, seed).to_host(),
                          host.sorted_random(many + 3, min, max, seed).to_host()));
  }

  template <class T>
  void expect_normal(std::size_t count) {
    const auto values = ctx().normal<T>(count, 1.0F, 4.0F, seed).to_host();
    std::vector<double> ranks;
    ranks.reserve(count);
    for (const T value : values) {
      ranks.push_back(std::erfc((1 - static_cast<double>(value)) / 4 / std::numbers::sqrt2) / 2);
    }
    EXPECT_TRUE(is_uniform(ranks));
    EXPECT_TRUE(falls_evenly(count / 2, 16, [&](std::size_t i) {
      return std::floor(ranks[2 * i] * 4) * 4 + std::floor(ranks[2 * i + 1] * 4);
    }));
    const double in_tails = static_cast<double>(count) / 500;
    const auto in_a_tail = [](double rank) { return rank < 0.001 || rank > 0.999; };
    EXPECT_NEAR(std::ranges::count_if(ranks, in_a_tail), in_tails, 5 * std::sqrt(in_tails));
  }
};

TEST_P(RandomFactories, FullRangesAreThePhiloxSequence) {
  for (const std::size_t count : awkward_counts) {
    EXPECT_TRUE(follows(ctx().random(count, 0U, ~0U, seed).to_host(), count,
                        [](std::size_t i) { return philox_word(seed, i); }));
    EXPECT_TRUE(follows(ctx().random(count, 0UL, ~0UL, seed).to_host(), count, [](std::size_t i) {
      return std::uint64_t{philox_word(seed, 2 * i + 1)} << 32U | philox_word(seed, 2 * i);
    }));
    EXPECT_TRUE(
        follows(ctx().random<std::uint8_t>(count, 0, 255, seed).to_host(), count,
                [](std::size_t i) { return philox_word(seed, i / 4) >> (24 - i % 4 * 8); }));
    EXPECT_TRUE(follows(ctx().random(count, -1.0F, 1.0F, seed).to_host(), count,
                        [](std::size_t i) { return (philox_word(seed, i) >> 8U) * 0x1p-23 - 1; }));
  }
}

TEST_P(RandomFactories, IntegersAreEvenInAnyRange) {
  expect_even<std::int8_t>(-128, 127, 16);
  expect_even<std::uint8_t>(10, 201, 12);
  expect_even<std::int16_t>(-30'000, 19'151, 12);
  expect_even(1, 6, 6);
  // Three quarters of a word is the range in which a plain multiplication is most biased.
  expect_even<std::uint32_t>(0, (3U << 30U) - 1, 12);
  expect_even<std::uint64_t>(0, (3ULL << 62U) - 1, 12);
  expect_even<std::int64_t>(-(3LL << 40U), -1, 12);
  expect_even(std::numeric_limits<std::int64_t>::min(), std::numeric_limits<std::int64_t>::max(),
              16);
}

TEST_P(RandomFactories, EqualIntegerBoundsGiveThatValue) {
  EXPECT_THAT(ctx().random(100, -7, -7).to_host(), ::testing::Each(-7));
  EXPECT_THAT(ctx().sorted_random(100, 7L, 7L).to_host(), ::testing::Each(7));
}

TEST_P(RandomFactories, RealsAreEvenAndStayBelowTheUpperBound) {
  expect_even_reals<float>(-3, 7, 100);
  expect_even_reals<double>(-3, 7, 100);
  expect_even_reals<__half>(0, 3, 96);
  expect_even_reals<__nv_bfloat16>(-2, 1, 96);
}

TEST_P(RandomFactories, EachValueOfANarrowRangeGetsItsShare) {
  expect_even_reals<float>(1, 1 + 0x4p-23, 4);
  expect_even_reals<float>(-1 - 0x4p-23, -1, 4);
  expect_even_reals<double>(1, 1 + 0x4p-52, 4);
  expect_even_reals<__half>(1, 1 + 0x4p-10, 4);
}

TEST_P(RandomFactories, ARangeMayBeWiderThanItsTypeCanHold) {
  constexpr double largest_float = std::numeric_limits<float>::max();
  constexpr double largest = std::numeric_limits<double>::max();
  expect_even_reals<float>(-largest_float, largest_float, 64);
  expect_even_reals<double>(-largest, largest, 64);
}

TEST_P(RandomFactories, AnElementDoesNotDependOnTheCount) {
  const auto all = ctx().random<std::int16_t>(30'000, -999, 999, seed).to_host();
  for (const std::size_t count : awkward_counts) {
    EXPECT_TRUE(follows(ctx().random<std::int16_t>(count, -999, 999, seed).to_host(), count,
                        [&](std::size_t i) { return all[i]; }));
  }
}

TEST_P(RandomFactories, UniformValuesHaveTheSameBitsAsOnTheHost) {
  expect_same_as_on_host<std::int8_t>(-100, 100);
  expect_same_as_on_host<std::uint16_t>(3, 60'000);
  expect_same_as_on_host(-2'000'000'000, 1'000'000'000);
  expect_same_as_on_host<std::uint64_t>(5, 3ULL << 62U);
  expect_same_as_on_host(-0.3F, 1.7F);
  expect_same_as_on_host(1e-44F, 1e-38F);
  expect_same_as_on_host(-0.3, 1e9);
  expect_same_as_on_host<__half>(-0.3F, 1.7F);
  expect_same_as_on_host<__nv_bfloat16>(-0.3F, 1.7F);
}

TEST_P(RandomFactories, EachContextHasASequenceOfItsOwnUnlessItIsSeeded) {
  const Context other = Context::create(device());
  const auto draw = [](const Context& from) { return from.random(64, 0, 1 << 30).to_host(); };
  EXPECT_NE(draw(ctx()), draw(other));

  ctx().set_seed(7);
  const auto first = draw(ctx());
  (void)ctx().random(64, 0, 1, seed);
  const auto second = draw(ctx());
  EXPECT_NE(first, second);
  other.set_seed(7);
  EXPECT_EQ(draw(other), first);
  EXPECT_EQ(draw(other), second);
  other.set_seed(8);
  EXPECT_NE(draw(other), first);
}

TEST_P(RandomFactories, UnseededSequencesAreTheSameInEveryRun) {
  in_child([] {
    const Context idle = Context::create(device());
    const Context seeded = Context::create(device());
    for (const std::uint64_t its_seed : {0ULL, ~0ULL, ~1ULL}) {
      seeded.set_seed(its_seed);
      EXPECT_EQ(Context::create(device()).random(8, 0, 1 << 30).to_host(),
                seeded.random(8, 0, 1 << 30).to_host());
    }
  });
}

TEST_P(RandomFactories, ASliceIsThatPartOfTheWholeArray) {
  const auto bytes = ctx().random<std::uint8_t>(9000, 0, 200, seed);
  const auto normals = ctx().normal(9000, 0.0F, 1.0F, seed);
  for (const std::size_t first : {1, 16, 4099}) {
    EXPECT_EQ(ctx().random<std::uint8_t>(4500, 0, 200, seed, first).to_host(),
              bytes.view(first, 4500).to_host());
    EXPECT_EQ(ctx().normal(4500, 0.0F, 1.0F, seed, first).to_host(),
              normals.view(first, 4500).to_host());
  }
  constexpr std::size_t far = (std::size_t{1} << 40U) + 1;
  EXPECT_EQ(ctx().random(1, 0U, ~0U, seed, far).element(0), philox_word(seed, far));
}

TEST_P(RandomFactories, NormalValuesFollowTheBellCurve) {
  expect_normal<float>(many);
  expect_normal<double>(many);
  expect_normal<__half>(many);
  expect_normal<__nv_bfloat16>(many / 10);
}

TEST_P(RandomFactories, NormalValuesWithNoDeviationAreTheMean) {
  EXPECT_THAT(ctx().normal(100, 2.5F, 0.0F).to_host(), ::testing::Each(2.5F));
}

TEST_P(RandomFactories, NormalValuesAreCloseToTheHosts) {
  EXPECT_THAT(ctx().normal(4'099, 0.0F, 1.0F, seed).to_host(),
              ::testing::Pointwise(::testing::FloatNear(1e-3F),
                                   Context::host().normal(4'099, 0.0F, 1.0F, seed).to_host()));
}

QUARRY_RUN_ON_EACH_DEVICE(RandomFactories);

}  // namespace
}  // namespace quarry::test
