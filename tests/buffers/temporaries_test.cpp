// A temporary owner can be read within its statement, but gives no view to write or to keep.

#include <cuda/std/span>

#include <span>
#include <type_traits>
#include <utility>

#include <quarry/compat/cudatemplates.hpp>
#include <quarry/mdspan.hpp>
#include <quarry/sharing.hpp>

#include "factories/fixture.hpp"

namespace quarry::test {
namespace {

using std::declval;
using ::testing::ElementsAre;

/// Whether `Target target = source` or `Target target(source)` compiles.
template <class Target, class Source>
constexpr bool initialises =
    std::is_convertible_v<Source, Target> || std::is_constructible_v<Target, Source>;

/// Whether `auto kept = source` compiles.
template <class Source>
constexpr bool can_be_kept = initialises<std::remove_cvref_t<Source>, Source>;

template <class Owner, class Writable, class ReadOnly>
constexpr bool converts_as_a_vector_does =
    std::is_convertible_v<Owner&, Writable> && std::is_convertible_v<const Owner&, Writable> &&
    std::is_convertible_v<Owner, ReadOnly> && !initialises<Writable, Owner> &&
    !initialises<Writable, const Owner>;

static_assert(converts_as_a_vector_does<Buffer<int>, View<int>, View<const int>>);
static_assert(converts_as_a_vector_does<Buffer<int>, std::span<int>, std::span<const int>>);
static_assert(
    converts_as_a_vector_does<Buffer<int>, cuda::std::span<int>, cuda::std::span<const int>>);
static_assert(converts_as_a_vector_does<PitchedBuffer<int, 2>, View<int, 2>, View<const int, 2>>);

template <class Result, std::size_t N>
constexpr bool is_only_a_source =
    std::is_convertible_v<Result, View<const int, N>> && !initialises<View<int, N>, Result> &&
    !initialises<std::span<int>, Result> && !can_be_kept<Result>;

template <class Owner>
constexpr bool has_mdspan = requires { to_mdspan(declval<Owner>()); };

template <class Owner, std::size_t N>
constexpr bool lends_only_when_named =
    std::is_same_v<decltype(declval<Owner&>().view()), View<int, N>> && has_mdspan<Owner&> &&
    is_only_a_source<decltype(declval<Owner>().view()), N> && !has_mdspan<Owner>;

static_assert(lends_only_when_named<Buffer<int>, 1>);
static_assert(lends_only_when_named<PitchedBuffer<int, 2>, 2>);
static_assert(lends_only_when_named<Batch<int>, 2>);
static_assert(lends_only_when_named<SharedView<int>, 1>);
static_assert(lends_only_when_named<Cuda::HostMemoryHeap2D<int>, 2>);
static_assert(has_mdspan<View<int, 2>> && !has_mdspan<TemporaryView<int, 2>>);

static_assert(is_only_a_source<decltype(declval<Buffer<int>>().view(0, 1)), 1>);
static_assert(is_only_a_source<decltype(declval<PitchedBuffer<int, 2>>().view({}, {})), 2>);
static_assert(!initialises<View<int>, decltype(declval<Batch<int>>()[0])>);
static_assert(!initialises<View<std::byte>, decltype(declval<Batch<int>>().storage())>);
static_assert(!initialises<View<std::byte>, decltype(declval<PitchedBuffer<int, 2>>().storage())>);

class Temporaries : public WithContext {};
QUARRY_RUN_ON_EACH_DEVICE(Temporaries);

TEST_P(Temporaries, ServeAsSources) {
  auto target = ctx().allocate<int>(2);
  quarry::copy(target, ctx().upload({1, 2}));
  EXPECT_THAT(target.to_host(), ElementsAre(1, 2));
  quarry::copy(target, ctx().upload({3, 4, 5}).view(1, 2), ctx().stream());
  target.append(ctx().upload({6}));
  target.append(ctx().upload({7}).view());
  EXPECT_THAT(target.to_host(), ElementsAre(4, 5, 6, 7));
}

TEST_P(Temporaries, CanBeReadWithinTheirStatement) {
  const auto read = [](View<const int> values) { return values.to_host(); };
  EXPECT_THAT(read(ctx().upload({1, 2})), ElementsAre(1, 2));
  EXPECT_THAT(read(ctx().upload({1, 2}).view(1, 1)), ElementsAre(2));
  EXPECT_EQ(ctx().upload({1, 2}).view().as<unsigned>().element(1), 2U);
}

}  // namespace
}  // namespace quarry::test
