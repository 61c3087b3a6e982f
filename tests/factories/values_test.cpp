#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <complex>
#include <cstdint>
#include <limits>
#include <list>
#include <numeric>
#include <ranges>
#include <stdexcept>

#include "factories/fixture.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;

class Factories : public WithContext {
 protected:
  template <class T>
  void expect_fill(const T& value) {
    for (const std::size_t count : awkward_counts) {
      if (count * sizeof(T) > 1'000'000) continue;
      EXPECT_TRUE(follows(ctx().fill(count, value).to_host(), count, [&](auto) { return value; }))
          << sizeof(T) << "-byte elements";
    }
  }

  template <std::size_t Bytes>
  void expect_fill_of_bytes() {
    std::array<std::uint8_t, Bytes> value{};
    for (std::size_t i = 0; i < Bytes; ++i) value[i] = static_cast<std::uint8_t>(i % 251 + 1);
    expect_fill(value);
  }

  template <class T>
  void expect_wrapping_steps(T first, T step) {
    for (const std::size_t count : awkward_counts) {
      auto sum = static_cast<std::uint64_t>(+first) - static_cast<std::uint64_t>(+step);
      EXPECT_TRUE(follows(ctx().ascending(count, first, step).to_host(), count,
                          [&](auto) { return sum += static_cast<std::uint64_t>(+step); }));
    }
  }
};

TEST_P(Factories, FillRepeatsANumber) {
  expect_fill<std::int8_t>(-3);
  expect_fill<__half>(1.5F);
  expect_fill(-0.0F);
  expect_fill(0x0123'4567'89ab'cdefULL);
  expect_fill(std::complex<double>(1, -2));
}

TEST_P(Factories, FillRepeatsAValueOfAnySize) {
  expect_fill_of_bytes<3>();
  expect_fill_of_bytes<12>();
  expect_fill_of_bytes<64>();
  expect_fill_of_bytes<65>();
  expect_fill_of_bytes<40'001>();
}

TEST_P(Factories, FillTakesBoolAndTypesWithNoDefaultConstructor) {
  struct Metres {
    explicit Metres(int length) : value(length) {}
    int value;
  };
  expect_fill(Metres(7));
  EXPECT_THAT(ctx().fill(2, true).to_host(), ElementsAre(true, true));
}

TEST_P(Factories, AscendingCountsFromZeroByDefault) {
  EXPECT_THAT(ctx().ascending<int>(4).to_host(), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(ctx().ascending<double>(3, 5).to_host(), ElementsAre(5, 6, 7));
}

TEST_P(Factories, AscendingIntegersWrapAround) {
  expect_wrapping_steps<std::int8_t>(100, -7);
  expect_wrapping_steps<std::uint16_t>(65'000, 65'521);
  expect_wrapping_steps<std::int32_t>(std::numeric_limits<std::int32_t>::max(), 1'000'003);
  expect_wrapping_steps<std::int64_t>(-5, 0x1234'5678'9abc'def1);
}

TEST_P(Factories, AscendingRealsAreNotARunningSum) {
  constexpr std::size_t count = 20'011;
  // Each of these sums is exact in the wider type.
  EXPECT_TRUE(follows(ctx().ascending(count, -3.7F, 0.1F).to_host(), count,
                      [](std::size_t i) { return double{-3.7F} + i * double{0.1F}; }));
  EXPECT_TRUE(follows(ctx().ascending(2'000, 0.3, 0.1).to_host(), 2'000,
                      [](std::size_t i) { return 0.3 + i * static_cast<long double>(0.1); }));
  EXPECT_TRUE(follows(ctx().ascending<__half>(count, -8.0F, 0.375F).to_host(), count,
                      [](std::size_t i) { return -8 + i * 0.375F; }));
  EXPECT_TRUE(follows(ctx().ascending<__nv_bfloat16>(count, 3.0F, -0.75F).to_host(), count,
                      [](std::size_t i) { return 3 - i * 0.75F; }));
}

TEST_P(Factories, AscendingRealsAreRoundedOnce) {
  // The products lie halfway between two values. `first`, which a double would lose, decides.
  constexpr float step = 1 + 0x1p-23F;
  EXPECT_EQ(ctx().ascending(8, 0x1p-100F, step).to_host()[3], 3 + 0x1p-21F);
  EXPECT_EQ(ctx().ascending(8, -0x1p-100F, step).to_host()[3], 3 + 0x1p-22F);
  const auto short_values = ctx().ascending<__nv_bfloat16>(300, 0x1p-100F, 1.0F).to_host();
  EXPECT_EQ(static_cast<float>(short_values[257]), 258);
}

TEST_P(Factories, UploadLeavesTheSourceFreeToChange) {
  std::vector<int> source(100'003);
  std::iota(source.begin(), source.end(), 0);
  const Buffer<int> buffer = ctx().upload(source);
  std::ranges::fill(source, -1);
  EXPECT_TRUE(follows(buffer.to_host(), source.size(), [](std::size_t i) { return i; }));
}

TEST_P(Factories, UploadTakesAnyRange) {
  const int array[] = {1, 2, 3};
  EXPECT_THAT(ctx().upload(array).to_host(), ElementsAre(1, 2, 3));
  EXPECT_THAT(ctx().upload(&array[1], 2).to_host(), ElementsAre(2, 3));
  EXPECT_THAT(ctx().upload({4, 5}).to_host(), ElementsAre(4, 5));
  EXPECT_THAT(ctx().upload<float>({4, 5}).to_host(), ElementsAre(4, 5));
  EXPECT_THAT(ctx().upload<int>(std::vector{4.5, 5.5}).to_host(), ElementsAre(4, 5));
  EXPECT_THAT(ctx().upload(std::list{6, 7}).to_host(), ElementsAre(6, 7));
  EXPECT_THAT(ctx().upload(std::vector{true, false}).to_host(), ElementsAre(true, false));
  EXPECT_THAT(ctx().upload(std::views::iota(8, 10)).to_host(), ElementsAre(8, 9));
}

TEST_P(Factories, GenerateOnHostCallsInIndexOrder) {
  std::size_t sum = 0;
  const auto sums = ctx().generate_on_host<long>(1'000, [&](std::size_t i) { return sum += i; });
  EXPECT_TRUE(follows(sums.to_host(), 1'000, [](std::size_t i) { return i * (i + 1) / 2; }));
}

TEST_P(Factories, GenerateOnHostFreesTheBufferIfTheFunctionThrows) {
  ctx().set_allocator("direct");
  const auto failing = [](std::size_t) -> int { throw std::domain_error("no value"); };
  EXPECT_THROW((void)ctx().generate_on_host<int>(10, failing), std::domain_error);
  EXPECT_EQ(ctx().allocator()->stats().live_bytes, 0);
}

TEST_P(Factories, NoElementsTakeNoMemory) {
  ctx().set_allocator("direct");
  const Buffer<float> buffers[] = {
      ctx().allocate<float>(0),
      ctx().upload(std::vector<float>()),
      ctx().fill(0, 1.0F),
      ctx().ascending<float>(0),
      ctx().random<float>(0, 0, 1),
      ctx().normal<float>(0, 0, 1),
      ctx().sorted_random<float>(0, 0, 1),
      ctx().generate_on_host<float>(0,
                                    [](std::size_t) -> float { throw std::logic_error("call"); }),
  };
  for (const auto& buffer : buffers) {
    EXPECT_EQ(buffer.data(), nullptr);
    EXPECT_TRUE(buffer.to_host().empty());
  }
  EXPECT_EQ(ctx().allocator()->stats().allocations, 0);
}

TEST_P(Factories, BadInputIsNamedAndChangesNothing) {
  const Context fresh = Context::create(device());
  fresh.set_seed(1);
  ctx().set_seed(1);
  constexpr float nan = std::numeric_limits<float>::quiet_NaN();
  constexpr double infinity = std::numeric_limits<double>::infinity();
  constexpr std::size_t huge = std::numeric_limits<std::size_t>::max() / 2;
  const Context& c = ctx();
  c.set_allocator("direct");

  EXPECT_THAT([&] { return c.random(9, 5, -5); }, refused_for("min is 5 and max is -5"));
  EXPECT_THAT([&] { return c.random(9, ~0ULL, 1ULL); }, refused_for("reversed"));
  EXPECT_THAT([&] { return c.sorted_random(9, 2.0, 1.0); }, refused_for("reversed"));
  EXPECT_THAT([&] { return c.random(9, 1.0F, 1.0F); }, refused_for("empty"));
  EXPECT_THAT([&] { return c.random(9, 0.0F, nan); }, refused_for("NaN"));
  EXPECT_THAT([&] { return c.sorted_random<__half>(0, nan, 1.0F); }, refused_for("NaN"));
  EXPECT_THAT([&] { return c.random(9, 0.0, infinity); }, refused_for("max is inf"));
  EXPECT_THAT([&] { return c.normal(9, 0.0F, -1.0F); }, refused_for("negative"));
  EXPECT_THAT([&] { return c.normal(9, nan, 1.0F); }, refused_for("mean is nan"));
  EXPECT_THAT([&] { return c.ascending(9, 0.0F, nan); }, refused_for("step is nan"));
  EXPECT_THAT([&] { return c.upload<int>(nullptr, 9); }, refused_for("null"));
  EXPECT_THAT([&] { return c.fill(huge, 1); }, refused_for("overflow"));
  EXPECT_THAT([&] { return c.random(huge, 0, 1); }, refused_for("overflow"));
  EXPECT_THAT([&] { return c.normal(huge, 0.0, 1.0); }, refused_for("overflow"));
  EXPECT_THAT([&] { return c.sorted_random(huge, 0, 1); }, refused_for("overflow"));

  EXPECT_EQ(c.allocator()->stats().allocations, 0);
  EXPECT_EQ(c.random(9, 0, 1 << 30).to_host(), fresh.random(9, 0, 1 << 30).to_host());
}

QUARRY_RUN_ON_EACH_DEVICE(Factories);

}  // namespace
}  // namespace quarry::test
