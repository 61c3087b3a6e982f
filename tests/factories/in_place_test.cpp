#include <cuda_fp16.h>

#include <array>
#include <cstdint>

#include "factories/fixture.hpp"
#include "harness/work.hpp"

namespace quarry::test {
namespace {

using ::testing::Each;

class FactoriesInPlace : public WithContext {
 protected:
  /// Has `make` write into boxes at many offsets and pitches. Each must get what a new buffer
  /// would, and every byte around it must stay as it was.
  template <class T, class Make>
  void expect_same_as_in_a_new_buffer(Make make) {
    for (const Extent<3> extent : {Extent{9'001, 1, 1}, {1, 7, 1}, {37, 50, 3}, {64, 9, 2}}) {
      const auto fresh = ctx().allocate<T>(Layout<T, 3>(extent).size());
      make(fresh);
      const std::vector<T> values = fresh.to_host();
      for (const std::size_t skip : {0, 1, 5}) {
        const std::size_t pitch = extent[0] * sizeof(T) + skip * alignof(T);
        const Layout<T, 3> layout(extent, pitch, pitch * (extent[1] + skip / 5));
        const std::size_t start = skip * alignof(T);
        const auto memory = ctx().fill(start + layout.padded_bytes() + 32, std::byte{0xA5});
        make(ctx().view(reinterpret_cast<T*>(memory.data() + start), layout));

        std::vector expected(memory.size(), std::byte{0xA5});
        quarry::copy(View(reinterpret_cast<T*>(&expected[start]), layout), values);
        EXPECT_TRUE(same_bits(memory.to_host(), expected))
            << sizeof(T) << "-byte elements, width " << extent[0] << ", skip " << skip;
      }
    }
  }

  template <class T>
  void expect_fill() {
    T value{};
    for (unsigned i = 0; auto& part : value) part = static_cast<T::value_type>(++i * 0x0103'0507U);
    expect_same_as_in_a_new_buffer<T>([&](const auto& target) { ctx().fill(target, value); });
  }

  template <class T>
  void expect_numbers() {
    const auto expect = [&](auto make) { expect_same_as_in_a_new_buffer<T>(make); };
    expect([&](const auto& target) { ctx().ascending(target, 3, 2); });
    expect([&](const auto& target) { ctx().random(target, 1, 100, 7); });
    expect([&](const auto& target) { ctx().sorted_random(target, 1, 100, 7); });
  }
};

TEST_P(FactoriesInPlace, FillWritesElementsOfAnySizeAtAnyAlignment) {
  expect_fill<std::array<std::uint8_t, 3>>();
  expect_fill<std::array<std::uint8_t, 4>>();
  expect_fill<std::array<std::uint32_t, 3>>();
  expect_fill<std::array<std::uint32_t, 17>>();
}

TEST_P(FactoriesInPlace, AnElementDependsOnItsIndexAndNotOnItsAddress) {
  expect_numbers<std::uint8_t>();
  expect_numbers<float>();
  expect_numbers<std::int64_t>();
  expect_same_as_in_a_new_buffer<__half>(
      [&](const auto& target) { ctx().normal(target, 0, 1, 7); });
  expect_same_as_in_a_new_buffer<float>([&](const auto& target) {
    ctx().generate_on_host(target, [](std::size_t i) { return i * i; });
  });
}

TEST_P(FactoriesInPlace, BadInputChangesNeitherTheMemoryNorTheSeeds) {
  ctx().set_seed(1);
  const auto buffer = ctx().fill(9, 1);
  EXPECT_THAT([&] { ctx().random(buffer, 2, 1); }, refused_for("reversed"));
  EXPECT_THAT([&] { ctx().upload(buffer, std::array{5, 6}); }, refused_for("sizes differ"));
  EXPECT_THAT(buffer.to_host(), Each(1));
  ctx().random(buffer, 0, 1 << 30);
  ctx().set_seed(1);
  EXPECT_EQ(buffer.to_host(), ctx().random(9, 0, 1 << 30).to_host());
}

TEST_P(FactoriesInPlace, TakeTheirTurnOnAnotherContextsBuffer) {
  const Context other = Context::create(device());
  const auto buffer = other.fill(100, 0);
  const auto scratch = ctx().allocate<int>(1);
  write(device(), other.stream(), {buffer.data(), buffer.size_bytes(), 1}, slowly);
  ctx().fill(buffer, 2);
  EXPECT_THAT(buffer.to_host(), Each(2));
  write(device(), ctx().stream(), {scratch.data(), sizeof(int), 1}, slowly);
  ctx().fill(buffer, 3);
  EXPECT_THAT(buffer.to_host(), Each(3));
}

QUARRY_RUN_ON_EACH_DEVICE(FactoriesInPlace);

}  // namespace
}  // namespace quarry::test
