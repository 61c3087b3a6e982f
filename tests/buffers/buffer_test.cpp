#include <cstdint>
#include <type_traits>
#include <utility>

#include "factories/fixture.hpp"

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

QUARRY_RUN_ON_EACH_DEVICE(Buffers);

}  // namespace
}  // namespace quarry::test
