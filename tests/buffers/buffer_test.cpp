#include <array>
#include <complex>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "factories/fixture.hpp"
#include "harness/host_heap.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;

static_assert(!std::is_copy_constructible_v<Buffer<int>> &&
              !std::is_copy_assignable_v<Buffer<int>>);
static_assert(std::is_nothrow_move_constructible_v<Buffer<int>>);

class Buffers : public WithContext {
 protected:
  void SetUp() override {
    WithContext::SetUp();
    if (!IsSkipped()) ctx().set_allocator("pool");
  }

  std::size_t live_bytes() { return ctx().allocator()->stats().live_bytes; }
};

TEST_P(Buffers, HaveTheSmallConveniencesOfAVector) {
  auto values = ctx().upload({1, 2, 3});
  values.resize(5, 9);
  values.resize(4, 7);
  EXPECT_EQ(values.element(3), 9);
  EXPECT_THROW(std::ignore = values.element(4), InvalidArgument);
  const auto read = [](View<const int> view) { return view.to_host(); };
  EXPECT_THAT(read(values), ElementsAre(1, 2, 3, 9));
  EXPECT_THAT(values.view(1, 2).to_host(), ElementsAre(2, 3));
  values.clear();
  EXPECT_TRUE(values.empty() && values.capacity() == 5);

  const auto image = ctx().allocate<int>(Extent{3, 2});
  ctx().ascending(image);
  const View<const int, 2> view = image;
  EXPECT_EQ(view.element(1, 1), 4);
  EXPECT_THAT(view.subview({1, 0}, {1, 2}).to_host(), ElementsAre(1, 4));
}

TEST_P(Buffers, OfManyMegabytesComeBackToTheHostWhole) {
  constexpr std::size_t count = 3'000'001;
  EXPECT_TRUE(
      follows(ctx().ascending<int>(count).to_host(), count, [](std::size_t i) { return i; }));
}

TEST_P(Buffers, AMoveHandsTheMemoryOverAndFreesWhatItReplaces) {
  Buffer<int> buffers[] = {ctx().upload({1, 2, 3}), ctx().allocate<int>(100)};
  const int* memory = buffers[0].data();
  buffers[1] = std::move(buffers[0]);

  EXPECT_EQ(buffers[1].data(), memory);
  EXPECT_THAT(buffers[1].to_host(), ElementsAre(1, 2, 3));
  EXPECT_EQ(buffers[0].data(), nullptr);
  EXPECT_TRUE(buffers[0].to_host().empty());
  EXPECT_EQ(live_bytes(), 3 * sizeof(int));
  buffers[1] = {};
  EXPECT_EQ(live_bytes(), 0);
}

TEST_P(Buffers, ABufferOutlivesItsContextAndASwapOfAllocator) {
  const auto maker = ctx().allocator();
  Buffer<int> buffer;
  {
    const Context brief = Context::create(device());
    brief.set_allocator(maker);
    buffer = brief.upload({4, 5});
    brief.set_allocator("direct");
  }
  EXPECT_THAT(buffer.to_host(), ElementsAre(4, 5));
  buffer = {};
  EXPECT_EQ(maker->stats().deallocations, 1);
}

TEST_P(Buffers, AnElementGetsTheAlignmentOfItsType) {
  struct alignas(4'096) Page {
    std::byte bytes[4'096];
  };
  const auto before = ctx().allocate<char>(1);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(ctx().allocate<Page>(2).data()) % 4'096, 0);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(ctx().allocate<Page>(2, 256).data()) % 4'096, 0);
}

TEST_P(Buffers, ABufferUsedOnAnotherStreamIsStillFreed) {
  const Stream other = Stream::create(device());
  Buffer<int>().use_on(other);
  ctx().fill(1'000, 1).use_on(other);
  EXPECT_EQ(live_bytes(), 0);
}

TEST_P(Buffers, ResizeKeepsTheElementsThatFit) {
  auto buffer = ctx().upload({1, 2, 3});
  const int* memory = buffer.data();
  buffer.resize(2);
  EXPECT_EQ(buffer.data(), memory);
  EXPECT_EQ(buffer.capacity(), 3);
  EXPECT_THAT(buffer.to_host(), ElementsAre(1, 2));

  buffer.resize(1'000);
  EXPECT_EQ(buffer.size(), 1'000);
  EXPECT_EQ(live_bytes(), 1'000 * sizeof(int));
  buffer.resize(2);
  buffer.shrink_to_fit();
  EXPECT_THAT(buffer.to_host(), ElementsAre(1, 2));
  EXPECT_EQ(live_bytes(), 2 * sizeof(int));
}

TEST_P(Buffers, AnEmptyBufferGrowsOnlyIfAContextMadeIt) {
  auto buffer = ctx().allocate<int>(0, 4'096);
  buffer.reserve(10);
  EXPECT_TRUE(buffer.empty());
  EXPECT_EQ(buffer.capacity(), 10);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 4'096, 0);
  EXPECT_THAT([] { Buffer<int>().resize(1); }, refused_for("no device"));
  EXPECT_TRUE(Buffer<int>().clone().empty());
}

TEST_P(Buffers, ResizeAndDiscardNeverHoldsBothBlocks) {
  auto buffer = ctx().allocate<char>(1'000);
  buffer.resize_and_discard(3'000);
  EXPECT_EQ(buffer.size(), 3'000);
  EXPECT_EQ(ctx().allocator()->stats().peak_live_bytes, 3'000);
}

TEST_P(Buffers, AResizeThatFailsLeavesTheBufferUsable) {
  ctx().set_allocator("direct:limit=1MiB");
  auto buffer = ctx().upload({1, 2});
  EXPECT_THAT([&] { buffer.resize(~0ULL / 2); }, refused_for("overflow"));
  EXPECT_THAT([&] { buffer.resize_and_discard(~0ULL / 2); }, refused_for("overflow"));
  EXPECT_THROW(buffer.resize(1'000'000), OutOfMemory);
  EXPECT_THAT(buffer.to_host(), ElementsAre(1, 2));

  EXPECT_THROW(buffer.resize_and_discard(1'000'000), OutOfMemory);
  EXPECT_EQ(buffer.data(), nullptr);
  buffer.resize(1);
  EXPECT_EQ(live_bytes(), sizeof(int));
}

TEST_P(Buffers, ACloneIsIndependent) {
  const auto original = ctx().upload({1, 2});
  const auto clone = original.clone();
  original.fill(7);
  EXPECT_THAT(clone.to_host(), ElementsAre(1, 2));
  clone.zero();
  EXPECT_THAT(original.to_host(), ElementsAre(7, 7));
  EXPECT_THAT(clone.to_host(), ElementsAre(0, 0));
}

TEST_P(Buffers, ReleasedMemoryCanBeAdopted) {
  auto buffer = ctx().upload({1, 2});
  int* memory = buffer.release();
  EXPECT_EQ(buffer.capacity(), 0);
  EXPECT_EQ(live_bytes(), 2 * sizeof(int));

  const Stream& stream = buffer.stream();
  EXPECT_THAT([&] { return Buffer<int>::adopt(memory, 2, nullptr, stream); }, refused_for("null"));
  EXPECT_THAT([&] { return Buffer<int>::adopt(nullptr, 2, buffer.allocator(), stream); },
              refused_for("null"));
  EXPECT_THAT(Buffer<int>::adopt(memory, 2, buffer.allocator(), stream).to_host(),
              ElementsAre(1, 2));
  EXPECT_EQ(live_bytes(), 0);
}

TEST_P(Buffers, MakingAndDroppingOneTakesNothingFromTheHostHeap) {
  (void)ctx().allocate<int>(100);
  const std::size_t before = host_allocations();
  (void)ctx().allocate<int>(100);
  EXPECT_EQ(host_allocations(), before);
}

TEST_P(Buffers, APitchedBufferHasAlignedRowsOfWholeElements) {
  using Triple = std::array<float, 3>;
  auto volume = ctx().allocate<Triple>(Extent{70, 5, 2});
  EXPECT_EQ(volume.layout().pitch(1), 1'536);
  EXPECT_EQ(live_bytes(), 1'536 * 10);

  volume.fill({1, 2, 3});
  const auto clone = volume.clone();
  volume.zero();
  EXPECT_EQ(clone.to_host(), std::vector(700, Triple{1, 2, 3}));
  EXPECT_EQ(volume.to_host(), std::vector(700, Triple{}));
  volume = {};
  EXPECT_TRUE(volume.clone().empty());
  EXPECT_EQ(live_bytes(), 1'536 * 10);
}

TEST_P(Buffers, ExtentsOfNothingTakeNoMemoryAndHugeOnesAreRefused) {
  EXPECT_EQ(ctx().allocate<int>(Extent{0, 5}).data(), nullptr);
  EXPECT_TRUE(ctx().allocate<int>(Extent{5, 0, 5}).to_host().empty());
  EXPECT_EQ(ctx().allocate_batch<int>(0, 5).device_table(), nullptr);
  EXPECT_THAT([&] { return ctx().allocate<int>(Extent{1 << 30, 1 << 30, 16}); },
              refused_for("overflow"));
  EXPECT_THAT([&] { return ctx().allocate<char>(Extent{-1, 1}); }, refused_for("overflow"));
  EXPECT_THAT([&] { return ctx().allocate_batch<int>(~0ULL / 4, 0); }, refused_for("overflow"));
  EXPECT_EQ(ctx().allocator()->stats().allocations, 0);
}

TEST_P(Buffers, ABatchIsOneAllocationWithTwoEqualTables) {
  const auto batch = ctx().allocate_batch<std::complex<float>>(5, 33);
  EXPECT_EQ(ctx().allocator()->stats().allocations, 1);
  std::vector<std::complex<float>*> on_device(5);
  quarry::copy(on_device, ctx().view(batch.device_table(), 5));
  EXPECT_EQ(on_device, batch.host_table());
  for (std::size_t i = 0; i < 5; ++i) {
    EXPECT_EQ(batch[i].data(), batch.host_table()[i]);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(batch[i].data()) % 256, 0);
  }
  EXPECT_THAT([&] { return batch[5]; }, refused_for("out of range"));
  EXPECT_THAT(ctx().allocate_batch<int>(2, 0).host_table(), ElementsAre(nullptr, nullptr));
}

QUARRY_RUN_ON_EACH_DEVICE(Buffers);

TEST(PitchedBuffer, StartsAtTheAlignmentThatIsAskedFor) {
  const auto first = Context::host().allocate<char>(1);
  const auto image = Context::host().allocate(Layout<float, 2>::padded({10, 10}, 4096), 4096);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(image.data()) % 4096, 0U);
}

TEST(Batch, OfBooleansComesBackToTheHost) {
  const auto batch = Context::host().allocate_batch<bool>(2, 3);
  Context::host().fill(batch, true);
  EXPECT_EQ(batch.to_host(), std::vector(2, std::vector(3, true)));
}

}  // namespace
}  // namespace quarry::test
