#include <cuda/std/span>

#include <array>
#include <cstdint>
#include <numeric>
#include <span>

#include <quarry/mdspan.hpp>

#include "factories/fixture.hpp"

namespace quarry::test {
namespace {

static_assert(std::is_trivially_copyable_v<View<int, 3>>);
static_assert(std::is_convertible_v<View<int, 2>, View<const int, 2>>);
static_assert(!std::is_convertible_v<View<const int>, View<int>>);
static_assert(!std::is_convertible_v<View<const int>, cuda::std::span<int>>);
static_assert(Writable<Batch<int>> && !Writable<View<const int>> && !Viewable<std::vector<int>>);

class Views : public ::testing::Test {
 protected:
  Views() { std::iota(numbers.begin(), numbers.end(), 0); }

  std::array<int, 120> numbers{};
  /// 4 x 3 x 2 in rows of 10 and slices of 50.
  View<int, 3> volume{numbers.data(), Layout<int, 3>({4, 3, 2}, 40, 200)};
};

TEST_F(Views, TheFirstIndexVariesFastest) {
  EXPECT_EQ(volume(3, 2, 1), 73);
  EXPECT_EQ(volume.size(), 24);
  EXPECT_EQ(volume.slice(1)(3, 2), 73);
  EXPECT_EQ(volume.slice(1).slice(2)[3], 73);
  EXPECT_EQ(volume.subview({1, 1, 1}, {3, 2, 1})(2, 1, 0), 73);
  EXPECT_EQ(to_mdspan(volume)(3, 2, 1), 73);
  EXPECT_EQ(to_mdspan(volume).extent(0), 4);
}

TEST_F(Views, APartMustLieInsideTheWhole) {
  EXPECT_TRUE(volume.subview({4, 0, 0}, {0, 3, 2}).empty());
  EXPECT_THAT([&] { return volume.subview({1, 0, 0}, {4, 1, 1}); }, refused_for("out of range"));
  EXPECT_THAT([&] { return volume.subview({0, -1, 0}, {1, 2, 1}); }, refused_for("out of range"));
  EXPECT_THAT([&] { return volume.slice(2); }, refused_for("out of range"));
}

TEST_F(Views, AFlatViewCanBeGivenAShapeThatFits) {
  const View flat(numbers.data(), numbers.size());
  EXPECT_EQ(flat.reshaped(Layout<int, 2>({12, 10}))(1, 2), 25);
  EXPECT_THAT([&] { return flat.reshaped(Layout<int, 2>({11, 11})); }, refused_for("out of range"));
}

TEST_F(Views, BytesCanBeReadAsAnotherTypeIfTheyDivideAndAlign) {
  const View<std::byte, 3> bytes = volume.as<std::byte>();
  EXPECT_EQ(bytes.extent(), (Extent{16, 3, 2}));
  EXPECT_EQ(bytes.as<unsigned>()(3, 2, 1), 73);
  using Triple = std::array<int, 3>;
  EXPECT_THAT([&] { return bytes.as<Triple>(); }, refused_for("whole number"));
  EXPECT_THAT([&] { return bytes.subview({1, 0, 0}, {4, 1, 1}).as<int>(); },
              refused_for("aligned"));
  EXPECT_THAT([&] { return to_mdspan(volume.subview({}, {3, 3, 2}).as<Triple>()); },
              refused_for("whole number"));
}

TEST_F(Views, ABufferAndItsPartsConvertToSpans) {
  const auto buffer = Context::host().upload(numbers);
  const cuda::std::span<int> whole = buffer;
  const cuda::std::span<const int> part = buffer.view(5, 3);
  const std::span<const int> standard = buffer;
  EXPECT_EQ(whole.data(), buffer.data());
  EXPECT_EQ(whole.size(), 120);
  EXPECT_EQ(part.back(), 7);
  EXPECT_EQ(standard.back(), 119);
}

TEST(Layouts, PaddingKeepsRowsAWholeNumberOfElements) {
  using Rgb = std::array<std::uint8_t, 3>;
  EXPECT_EQ((Layout<Rgb, 2>::padded({257, 2}).pitch(1)), 1'536);
  EXPECT_EQ((Layout<Rgb, 2>::padded({5, 2}, 4).padded_bytes()), 48);
  EXPECT_EQ((Layout<float, 3>::padded({64, 3, 2}).pitch(2)), 768);
  EXPECT_EQ((Layout<Rgb, 1>::padded(5).padded_bytes()), 15);
}

TEST(Layouts, APitchThatCannotWorkIsRefused) {
  using Image = Layout<int, 2>;
  using Volume = Layout<int, 3>;
  EXPECT_THAT([] { return Image({4, 2}, 12); }, refused_for("at least 16"));
  EXPECT_THAT([] { return Image({4, 2}, 18); }, refused_for("multiple of 4"));
  EXPECT_THAT([] { return Volume({4, 2, 2}, 16, 40); }, refused_for("multiple of 16"));
  EXPECT_THAT([] { return Image({4, 1ULL << 60U}, 16); }, refused_for("overflow"));
  EXPECT_THAT([] { return Image::padded({4, 2}, 0); }, refused_for("alignment"));
}

}  // namespace
}  // namespace quarry::test
