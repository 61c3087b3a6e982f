// What the manual shows of buffers, views, copies and sharing.

#include <complex>
#include <list>

#include "common.hpp"

namespace release {
namespace {

using quarry::Buffer, quarry::Extent, quarry::Layout, quarry::View;

template <class... Owners>
constexpr bool are_move_only = ((std::movable<Owners> && !std::copyable<Owners>) && ...);

static_assert(are_move_only<Buffer<int>, quarry::PitchedBuffer<int, 2>, quarry::Batch<int>>);
static_assert(std::same_as<quarry::ByteBuffer, Buffer<std::byte>>);
static_assert(sizeof(quarry::SharedHandle) == 64);

class Buffers : public OnEachDevice {};
RELEASE_ON_EACH_DEVICE(Buffers);
class GpuBuffers : public OnGpu {};

TEST_P(Buffers, ComeFromTheFactories) {
  const Context ctx = context();
  const Buffer<int> evens = ctx.ascending(5, 0, 2);
  EXPECT_EQ(evens.to_host(), Ints({0, 2, 4, 6, 8}));
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 20U);
  const Ints values{1, 2, 3};
  EXPECT_EQ(ctx.upload(values).to_host(), values);
  EXPECT_EQ(ctx.upload(values.data(), 2).to_host(), Ints({1, 2}));
  EXPECT_EQ(ctx.ascending(2, 1).to_host(), Ints({1, 2}));
  EXPECT_EQ(ctx.random<float>(3, -1.0F, 1.0F, 42).size(), 3U);
  EXPECT_EQ(ctx.sorted_random<std::uint32_t>(3, 0, 999).size_bytes(), 12U);
  EXPECT_EQ(ctx.generate_on_host<char>(26, [](std::size_t i) { return 'a' + i; }).element(25), 'z');
  EXPECT_THROW(static_cast<void>(ctx.random(3, 1.0F, 0.0F)), InvalidArgument);
}

TEST_P(Buffers, GrowAndShrink) {
  const Context ctx = context();
  Buffer<int> buffer = ctx.upload(Ints{1, 2, 3});
  buffer.reserve(8);
  buffer.resize(2);
  EXPECT_TRUE(buffer.capacity() == 8 && buffer.size() == 2);
  buffer.resize(3, 9);
  buffer.shrink_to_fit();
  EXPECT_EQ(buffer.capacity(), 3U);
  const auto more = ctx.ascending(3, 5);
  buffer.append(ctx.fill(1, 4));
  buffer.append(more.view(0, 2));
  buffer.append(std::list{7});
  EXPECT_EQ(buffer.to_host(), Ints({1, 2, 9, 4, 5, 6, 7}));
  EXPECT_EQ(buffer.element(2), 9);
  buffer.clear();
  EXPECT_TRUE(buffer.empty() && buffer.capacity() >= 7);
  buffer.resize_and_discard(2);
  buffer.zero();
  EXPECT_EQ(buffer.to_host(), Ints({0, 0}));
}

TEST_P(Buffers, AreClonedReleasedAndAdopted) {
  const Context ctx = context();
  auto original = ctx.upload(Ints{1, 2});
  auto clone = original.clone();
  original.fill(7);
  auto adopted = Buffer<int>::adopt(clone.release(), 2, ctx.allocator(), ctx.stream());
  EXPECT_TRUE(adopted.to_host() == Ints({1, 2}) && original.to_host() == Ints({7, 7}));
  adopted = {};
  const std::size_t bytes = original.capacity() * sizeof(int);
  const auto allocator = original.allocator();
  allocator->deallocate(original.release(), bytes, ctx.stream());
  EXPECT_EQ(allocator->stats().live_bytes, 0U);
}

TEST_P(Buffers, HaveViewsOfTheirParts) {
  const Context ctx = context();
  auto buffer = ctx.fill(6, 0);
  const View<int> middle = buffer.view(2, 3);
  ctx.ascending(middle, 7);
  const View<std::byte> bytes = middle.as<std::byte>();
  const View<int> all = buffer;
  const View<const int> read_only = buffer;
  EXPECT_EQ(all.to_host(), Ints({0, 0, 7, 8, 9, 0}));
  EXPECT_TRUE(read_only.element(3) == 8 && bytes.size() == 12);
  EXPECT_EQ(ctx.view(buffer.data() + 3, 2).to_host(), Ints({8, 9}));
}

TEST_P(Buffers, AreCopiedToAndFromAnyRange) {
  const Context ctx = context();
  auto first = ctx.allocate<int>(3);
  auto second = ctx.fill(4, 0);
  const std::list<int> list{1, 2, 3};
  quarry::copy(first, list);
  quarry::copy(second.view(1, 3), first, ctx.stream());
  quarry::prefetch(second, Device::host());
  std::vector<Ints> rows(2, Ints(2));
  quarry::copy(rows, ctx.view(second.data(), Layout<int, 2>({2, 2})));
  EXPECT_EQ(rows, std::vector<Ints>({{0, 1}, {2, 3}}));
  Ints own(4);
  quarry::copy(View(own.data(), 4), second);
  EXPECT_EQ(own, Ints({0, 1, 2, 3}));
  EXPECT_EQ(View(own.data(), Layout<int, 2>({2, 2}))(0, 1), 2);
  EXPECT_THROW(quarry::copy(second, list), InvalidArgument);

  quarry::set_staging_options({.pinned_bytes = mib, .threads = 2, .threshold_bytes = mib / 2});
  EXPECT_TRUE(ctx.upload(Ints(mib, 9)).to_host() == Ints(mib, 9));
  quarry::set_staging_options({});
}

TEST_P(Buffers, OfImagesAndVolumesHavePaddedRows) {
  const Context ctx = context();
  quarry::PitchedBuffer<int, 2> image = ctx.allocate<int>(Extent{64, 48});
  image.zero();
  ctx.fill(image.view({10, 20}, {2, 2}), 5);
  const auto clone = image.clone();
  Ints corner(6);
  quarry::copy(corner, clone.view({9, 20}, {3, 2}));
  EXPECT_EQ(corner, Ints({0, 5, 5, 0, 5, 5}));
  EXPECT_TRUE(clone.extent() == Extent(64, 48) && clone.size() == std::size_t{64} * 48);
  EXPECT_TRUE(clone.layout().pitch(1) % 256 == 0 && is_multiple(clone.data(), on_host() ? 1 : 512));

  auto volume = ctx.allocate(Layout<int, 3>({1, 2, 2}, 16), 1024);
  EXPECT_TRUE(volume.layout().padded_bytes() == 64 && is_multiple(volume.data(), 1024));
  volume.fill(5);
  EXPECT_EQ(volume.to_host(), Ints(4, 5));
  volume.storage().fill(std::byte{0xFF});
  EXPECT_EQ(volume.to_host(), Ints(4, -1));
}

TEST_P(Buffers, OfABatchHaveATwinAndTables) {
  const Context ctx = context();
  auto batch = ctx.allocate_batch<std::complex<float>>(2, 3);
  ctx.ascending(batch.view().as<float>());
  auto twin = batch.host_twin();
  quarry::copy(twin, batch);
  EXPECT_EQ(twin[1][2], std::complex<float>(10, 11));
  std::vector<std::complex<float>*> table(2);
  quarry::copy(table, ctx.view(batch.device_table(), 2));
  EXPECT_EQ(table, batch.host_table());
}

TEST_F(GpuBuffers, AreOpenedByTheirHandle) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("pool");
  auto weights = ctx.allocate_shareable<float>(1000);
  ctx.fill(weights, 1.0F);
  const quarry::SharedHandle handle = quarry::share(weights);
  const quarry::SharedView<float> shared(ctx, handle);
  EXPECT_EQ(shared.view().to_host(), std::vector<float>(1000, 1.0F));
}

TEST(HostBuffers, CannotBeShared) {
  const auto weights = Context::host().fill(1000, 1.0F);
  EXPECT_THROW(static_cast<void>(quarry::share(weights)), quarry::Unsupported);
}

}  // namespace
}  // namespace release
