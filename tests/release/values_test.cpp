// Digests of what the factories of the release wrote.

#include <array>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <type_traits>

#include "common.hpp"
#include "digest.hpp"

namespace release {
namespace {

constexpr std::size_t count = 5003;
constexpr std::uint64_t seeds[] = {0, 42, 0xFEDCBA9876543210U};

/// Narrow bounds and wide ones, which for an integer are its whole range.
template <class T>
std::vector<std::pair<T, T>> bounds() {
  if constexpr (!std::is_integral_v<T>) {
    return {{T(0.0F), T(1.0F)}, {T(-1000.0F), T(3.5F)}};
  } else {
    return {{T(3), T(99)}, {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()}};
  }
}

class Values : public OnEachDevice {
 protected:
  /// Adds what `factory` makes from a count, and expects it to write the same into existing memory.
  template <class Factory>
  void add(const Context& ctx, std::size_t size, const Factory& factory) {
    const auto made = factory(size).to_host();
    const auto target = ctx.allocate<typename decltype(made)::value_type>(size);
    factory(target);
    digest.add(made);
    in_place.add(target.to_host());
  }

  void expect_digest(std::uint64_t expected) const {
    EXPECT_EQ(digest.value, expected);
    EXPECT_EQ(in_place.value, expected);
  }

  Digest digest;
  Digest in_place;
};
RELEASE_ON_EACH_DEVICE(Values);

TEST_P(Values, OfFill) {
  const Context ctx = context();
  const auto fill = [&](auto value) {
    add(ctx, count, [&](auto& to) { return ctx.fill(to, value); });
  };
  for_each_number([&]<class T>(T) { fill(static_cast<T>(77.25F)); });
  fill(std::array<std::uint8_t, 3>{1, 2, 3});
  fill(std::array<int, 25>{1, 2, 3, 4});
  expect_digest(0x71DB045913790EEAU);
}

TEST_P(Values, OfAscending) {
  const Context ctx = context();
  for_each_number([&]<class T>(T) {
    digest.add(ctx.ascending<T>(count).to_host());
    const auto target = ctx.allocate<T>(count);
    ctx.ascending(target);
    in_place.add(target.to_host());
    add(ctx, count, [&](auto& to) { return ctx.ascending(to, T(5.3F), T(3.1F)); });
  });
  expect_digest(0x62AC967AED2277B1U);
}

TEST_P(Values, OfRandom) {
  const Context ctx = context();
  for_each_number([&]<class T>(T) {
    for (const std::uint64_t seed : seeds) {
      for (const auto& ends : bounds<T>()) {
        add(ctx, count, [&](auto& to) { return ctx.random(to, ends.first, ends.second, seed); });
      }
    }
  });
  expect_digest(0x0D21D73404D2300CU);
}

TEST_P(Values, OfASliceAreThoseOfTheWholeArray) {
  const Context ctx = context();
  const std::size_t first = 1001;
  const auto uniform = ctx.random(count, 0.0F, 1.0F, 42);
  const auto normal = ctx.normal(count, 0.0F, 1.0F, 42);
  EXPECT_EQ(ctx.random(100, 0.0F, 1.0F, 42, first).to_host(), uniform.view(first, 100).to_host());
  EXPECT_EQ(ctx.normal(100, 0.0F, 1.0F, 42, first).to_host(), normal.view(first, 100).to_host());
}

TEST_P(Values, AfterSetSeed) {
  const Context ctx = context();
  for (const std::uint64_t seed : seeds) {
    ctx.set_seed(seed);
    digest.add(ctx.random(count, 0, 1 << 30).to_host());
    digest.add(ctx.sorted_random(count, 0.0, 1.0).to_host());
  }
  EXPECT_EQ(digest.value, 0x59698E40921DAFA7U);
}

TEST_P(Values, OfSortedRandom) {
  const Context ctx = context();
  for_each_number([&]<class T>(T) {
    // The values depend on the count too.
    for (const auto& run : {std::pair<std::size_t, std::uint64_t>{7, seeds[0]},
                            {count, seeds[1]},
                            {100'003, seeds[2]}}) {
      for (const auto& ends : bounds<T>()) {
        add(ctx, run.first,
            [&](auto& to) { return ctx.sorted_random(to, ends.first, ends.second, run.second); });
      }
    }
  });
  expect_digest(0xDC0C88D9E51EE4C5U);
}

TEST_P(Values, OfGenerateOnHost) {
  const Context ctx = context();
  for_each_number([&]<class T>(T) {
    const auto buffer = ctx.generate_on_host<T>(count, Ramp<T>{});
    digest.add(buffer.to_host());
    buffer.zero();
    ctx.generate_on_host(buffer, Ramp<T>{});
    in_place.add(buffer.to_host());
  });
  expect_digest(ramp_digest);
}

TEST(HostValues, OfNormal) {
  const Context ctx = Context::host();
  Digest digest;
  for_each_real([&]<class T>(T) {
    for (const std::uint64_t seed : seeds) {
      const auto buffer = ctx.normal(count, T(1.0F), T(4.0F), seed);
      const auto made = buffer.to_host();
      buffer.zero();
      ctx.normal(buffer, T(1.0F), T(4.0F), seed);
      // As floats, because a double's last bit depends on which code libm picks for the processor.
      for (const auto& values : {made, buffer.to_host()}) {
        for (const T value : values) digest.add(std::vector{static_cast<float>(value)});
      }
    }
  });
  EXPECT_EQ(digest.value, 0x065CB520F71DCCA9U);
}

class GpuValues : public OnGpu {};

TEST_F(GpuValues, OfNormalAreCloseToTheHosts) {
  for_each_real([&]<class T>(T zero) {
    const auto gpu = Context::create(0).normal(count, zero, T(1.0F), 42).to_host();
    const auto host = Context::host().normal(count, zero, T(1.0F), 42).to_host();
    // A real of 16 bits may round the other way, and its steps are up to 1/32 here.
    const double tolerance = sizeof(T) == 2 ? 0.04 : 1e-3;
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_NEAR(static_cast<float>(gpu[i]), static_cast<float>(host[i]), tolerance) << i;
    }
  });
}

TEST_P(Values, WithoutASeedFromTheFirstContextOfAProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // Starts the program again, for this test alone.
  const auto draw = [&] {
    const Context ctx = Context::create(device());
    digest.add(ctx.random(count, 0, 1 << 30).to_host());
    digest.add(ctx.random(count, 0, 1 << 30, 42).to_host());  // Takes nothing from the sequence.
    digest.add(ctx.sorted_random(count, 0.0, 1.0).to_host());
    static_cast<void>(ctx.normal(count, 0.0F, 1.0F));  // Takes one seed from it.
    const auto target = ctx.allocate<float>(count);
    ctx.random(target, -1.0F, 1.0F);
    digest.add(target.to_host());
    std::cerr << "digest " << digest.value << '\n';
    std::_Exit(0);
  };
  EXPECT_EXIT(draw(), testing::ExitedWithCode(0), "digest 9406368933666929938\n");
}

}  // namespace
}  // namespace release
