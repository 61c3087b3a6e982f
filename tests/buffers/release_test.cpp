// Memory that a buffer has released can be freed or adopted, whenever its sizes were read.

#include "factories/fixture.hpp"
#include "harness/conformance.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;

void release_and_free(Buffer<int> buffer) {
  int* memory = buffer.release();
  buffer.allocator()->deallocate(memory, buffer.capacity() * sizeof(int), buffer.stream());
}

/// Frees blocks with and without a record of their own in the allocator.
void release_and_free_each_kind(const Context& ctx) {
  release_and_free(ctx.allocate<int>(0));
  release_and_free(ctx.allocate<int>(1000));
  release_and_free(ctx.allocate<int>(1000, /*alignment*/ 4096));

  auto used_elsewhere = ctx.allocate<int>(1000);
  used_elsewhere.use_on(Stream::create(ctx.device()));
  release_and_free(std::move(used_elsewhere));

  auto grown = ctx.allocate<int>(2_MiB);
  grown.reserve(3_MiB);
  release_and_free(std::move(grown));

  const Label label("released");
  release_and_free(ctx.allocate<int>(1000));
}

/// The elements 1 and 2, with room for 1000.
Buffer<int> with_spare_room(const Context& ctx) {
  auto buffer = ctx.upload({1, 2});
  buffer.reserve(1000);
  return buffer;
}

TEST_P(EveryStrategy, FreesAReleasedBlockByTheCapacityThatIsReadAfterwards) {
  release_and_free_each_kind(new_context());
  EXPECT_EQ(stats().live_bytes, 0U);
}

TEST_P(EveryStrategy, FreesAReleasedBlockInABudget) {
  const Context ctx = new_context();
  ctx.set_allocator(make_budget(make_budget(allocator, 64_MiB), 32_MiB));
  release_and_free_each_kind(ctx);
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
  EXPECT_EQ(stats().live_bytes, 0U);
}

TEST_P(EveryStrategy, FreesAReleasedBlockByTheCapacityThatWasReadBefore) {
  auto buffer = with_spare_room(new_context());
  const std::size_t bytes = buffer.capacity() * sizeof(int);
  allocator->deallocate(buffer.release(), bytes, stream());
  EXPECT_EQ(stats().live_bytes, 0U);
}

TEST_P(EveryStrategy, AReleasedBlockIsAdoptedWithItsSizeAndCapacity) {
  for (const std::size_t count : {0, 2}) {
    auto buffer = with_spare_room(new_context());
    const auto adopted = Buffer<int>::adopt(buffer.release(), count, allocator, stream());
    EXPECT_THAT(adopted.to_host(), ElementsAre(1, 2));
    EXPECT_EQ(adopted.capacity(), 1000U);
  }
  EXPECT_EQ(stats().live_bytes, 0U);
}

TEST_P(EveryStrategy, AReleasedBlockIsNotAdoptedAsMoreThanItHolds) {
  int* memory = new_context().allocate<int>(3).release();
  EXPECT_THROW((void)Buffer<int>::adopt(memory, 4, allocator, stream()), InvalidArgument);
  EXPECT_THROW(
      (void)Buffer<double>::adopt(reinterpret_cast<double*>(memory), 1, allocator, stream()),
      InvalidArgument);
  EXPECT_EQ(Buffer<int>::adopt(memory, 3, allocator, stream()).size(), 3U);
}

}  // namespace
}  // namespace quarry::test
