#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <optional>
#include <vector>

#include <quarry/quarry.hpp>

#include "harness/each_device.hpp"

namespace quarry::test {

/// Gives each test a new context on each device.
class WithContext : public OnEachDevice {
 protected:
  const Context& ctx() {
    if (!context_) context_ = Context::create(device());
    return *context_;
  }

 private:
  std::optional<Context> context_;
};

/// Matches a callable that throws `InvalidArgument` with `words` in its message.
inline auto refused_for(const char* words) {
  return ::testing::ThrowsMessage<InvalidArgument>(::testing::HasSubstr(words));
}

/// Whether there are `count` values, and value i has the bits of `expected(i)`.
template <class T, class Expected>
::testing::AssertionResult follows(const std::vector<T>& values, std::size_t count,
                                   Expected expected) {
  if (values.size() != count) return ::testing::AssertionFailure() << values.size() << " values";
  for (std::size_t i = 0; i < count; ++i) {
    const auto wanted = static_cast<T>(expected(i));
    const auto* got = reinterpret_cast<const std::byte*>(&values[i]);
    if (std::equal(got, got + sizeof(T), reinterpret_cast<const std::byte*>(&wanted))) continue;
    return ::testing::AssertionFailure() << "element " << i << " of " << count << " is wrong";
  }
  return ::testing::AssertionSuccess();
}

template <class T>
::testing::AssertionResult same_bits(const std::vector<T>& actual, const std::vector<T>& expected) {
  return follows(actual, expected.size(), [&](std::size_t i) { return expected[i]; });
}

/// Sizes on both sides of a pack, a block and a tile.
inline constexpr std::size_t awkward_counts[] = {1, 2, 3, 15, 16, 17, 4095, 4096, 4097, 20'011};

}  // namespace quarry::test
