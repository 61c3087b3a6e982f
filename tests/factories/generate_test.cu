#include <cuda_runtime.h>

#include <cstdint>
#include <functional>

#include "factories/fixture.hpp"
#include "factories/philox_reference.hpp"

namespace quarry::test {
namespace {

/// Differs between indices that are 2^32 apart.
struct Hash {
  __host__ __device__ std::uint64_t operator()(std::size_t i) const {
    return i * 0x0101'0101'0101'0103 + (i >> 32U) * 77;
  }
};

struct Rgb {
  std::uint8_t channels[3];
};

struct Shades {
  __host__ __device__ Rgb operator()(std::size_t i) const {
    return {{static_cast<std::uint8_t>(i), static_cast<std::uint8_t>(i >> 8U), 9}};
  }
};

struct CountsCalls {
  __host__ __device__ std::uint8_t operator()(std::size_t i) const { return ++calls[i]; }
  std::uint8_t* calls;
};

class Generate : public WithContext {
 protected:
  template <class T, class Function>
  void expect_values_of(Function function) {
    for (const std::size_t count : awkward_counts) {
      EXPECT_TRUE(follows(ctx().generate<T>(count, function).to_host(), count, function));
    }
  }
};

TEST_P(Generate, ElementIsTheFunctionOfItsIndex) {
  expect_values_of<std::uint8_t>(Hash{});
  expect_values_of<std::uint16_t>(Hash{});
  expect_values_of<float>(Hash{});
  expect_values_of<std::uint64_t>(Hash{});
  expect_values_of<Rgb>(Shades{});
}

TEST_P(Generate, CallsTheFunctionOnceForEachIndexAndForNoOther) {
  const auto calls = ctx().fill<std::uint8_t>(30'000, 0);
  EXPECT_EQ(ctx().generate<std::uint8_t>(0, CountsCalls{calls.data()}).data(), nullptr);
  (void)ctx().generate<std::uint8_t>(20'011, CountsCalls{calls.data()});
  EXPECT_TRUE(follows(calls.to_host(), 30'000, [](std::size_t i) { return i < 20'011; }));
}

QUARRY_RUN_ON_EACH_DEVICE(Generate);

constexpr std::size_t huge = (std::size_t{1} << 32U) + 20'011;

template <class T, class Predicate>
__global__ void count_failures(const T* values, Predicate holds, unsigned* failures) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < huge;
       i += gridDim.x * blockDim.x) {
    if (!holds(values, i)) atomicMax(failures, 1);
  }
}

struct IsHash {
  __device__ bool operator()(const std::uint8_t* values, std::size_t i) const {
    return values[i] == static_cast<std::uint8_t>(Hash{}(i));
  }
};

struct IsProgression {
  __device__ bool operator()(const std::uint8_t* values, std::size_t i) const {
    return values[i] == static_cast<std::uint8_t>(first + i * step);
  }
  unsigned first;
  unsigned step;
};

/// In order, and within one of where a uniform value of that rank is expected.
struct IsSortedUniform {
  __device__ bool operator()(const std::uint8_t* values, std::size_t i) const {
    const auto expected = static_cast<int>(i / (huge / 256 + 1));
    return abs(values[i] - expected) <= 1 && (i == 0 || values[i - 1] <= values[i]);
  }
};

class PastFourBillion : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    if (Device(0).memory().free_bytes < 5 * huge) GTEST_SKIP() << "needs 21 GiB on the GPU";
    ctx = Context::create(0);
  }

  template <class Predicate>
  bool everywhere(const Buffer<std::uint8_t>& buffer, Predicate holds) {
    const auto failures = ctx.fill(1, 0U);
    const DeviceGuard guard(0);
    detail::launch(count_failures<std::uint8_t, Predicate>, 4'096, 256, ctx.stream(), buffer.data(),
                   holds, failures.data());
    return buffer.size() == huge && failures.to_host()[0] == 0;
  }

  static constexpr std::size_t tail_count = 40'000;
  static constexpr std::size_t tail_start = huge - tail_count;

  /// The last elements, which lie on both sides of index 2^32.
  template <class T>
  std::vector<T> tail(const Buffer<T>& buffer) {
    std::vector<T> values(tail_count);
    ctx.synchronize();
    check_cuda(cudaMemcpy(values.data(), buffer.data() + tail_start, tail_count * sizeof(T),
                          cudaMemcpyDefault),
               "reading the tail");
    return values;
  }

  Context ctx = Context::host();
};

TEST_F(PastFourBillion, FillAscendingAndGenerateAreRightToTheEnd) {
  EXPECT_TRUE(everywhere(ctx.fill<std::uint8_t>(huge, 41), IsProgression{41, 0}));
  EXPECT_TRUE(everywhere(ctx.ascending<std::uint8_t>(huge, 5, 3), IsProgression{5, 3}));
  EXPECT_TRUE(everywhere(ctx.generate<std::uint8_t>(huge, Hash{}), IsHash{}));
  EXPECT_TRUE(follows(tail(ctx.ascending<float>(huge)), tail_count,
                      [](std::size_t i) { return tail_start + i; }));
  constexpr Rgb colour{{1, 2, 3}};
  EXPECT_TRUE(
      follows(tail(ctx.fill(huge, colour)), tail_count, [&](std::size_t) { return colour; }));
}

TEST_F(PastFourBillion, RandomFactoriesAreRightToTheEnd) {
  EXPECT_TRUE(follows(tail(ctx.random(huge, 0U, ~0U, 1)), tail_count,
                      [](std::size_t i) { return philox_word(1, tail_start + i); }));
  EXPECT_TRUE(everywhere(ctx.sorted_random<std::uint8_t>(huge, 0, 255, 1), IsSortedUniform{}));

  const auto bell = tail(ctx.normal(huge, 100.0F, 1.0F, 1));
  EXPECT_THAT(bell, ::testing::Each(::testing::FloatNear(100, 7)));
  EXPECT_NE(bell.back(), ctx.normal(huge % (1ULL << 32U), 100.0F, 1.0F, 1).to_host().back());
}

TEST_F(PastFourBillion, TransfersAreRightToTheEnd) {
  const std::vector<std::uint8_t> values = ctx.generate<std::uint8_t>(huge, Hash{}).to_host();
  EXPECT_TRUE(everywhere(ctx.upload(values), IsHash{}));
  EXPECT_TRUE(everywhere(ctx.generate_on_host<std::uint8_t>(huge, Hash{}), IsHash{}));
}

}  // namespace
}  // namespace quarry::test
