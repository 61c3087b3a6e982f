#include <optional>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

TEST_P(EveryStrategy, CountsAShareableBufferAndUnmapsItBehindItsWork) {
  const Context ctx = new_context();
  if (device().is_host() || subject().host_visible) {
    EXPECT_THROW(std::ignore = ctx.allocate_shareable<char>(1), Unsupported);
    return;
  }
  const Stream other = new_stream();
  {
    const auto buffer = ctx.allocate_shareable<char>(3_MiB);
    EXPECT_GE(stats().live_bytes, 3_MiB);
    EXPECT_GE(stats().reserved_bytes, 4_MiB);
    EXPECT_EQ(stats().allocations, 1U);
    const Pattern pattern = fresh_pattern(buffer);
    write(device(), stream(), pattern);
    other.wait(Event(stream()));
    buffer.use_on(other);
    check(device(), stream(), pattern, slowly);
    check(device(), other, pattern, 2 * slowly);
  }
  write(device(), stream(), fresh_pattern(ctx.allocate_shareable<char>(1_KiB)));
  EXPECT_TRUE(trims_to_nothing());
}

class Shareable : public ::testing::Test {
 protected:
  void SetUp() override { QUARRY_NEEDS_GPUS(1); }

  static Context context_on(const char* spec) {
    Context context = Context::create(0);
    context.set_allocator(spec);
    return context;
  }
};

TEST_F(Shareable, SharesTheLimitWithOtherBlocksAndTakesTheirCache) {
  for (const char* spec : {"pool:limit=64MiB", "caching:limit=64MiB", "direct:limit=64MiB"}) {
    SCOPED_TRACE(spec);
    const Context ctx = context_on(spec);
    std::ignore = ctx.allocate<char>(32_MiB);
    std::optional buffer(ctx.allocate_shareable<char>(40_MiB));
    EXPECT_THROW(std::ignore = ctx.allocate<char>(32_MiB), OutOfMemory);
    EXPECT_THROW(std::ignore = ctx.allocate_shareable<char>(32_MiB), OutOfMemory);
    write(0, ctx.stream(), fresh_pattern(*buffer), slowly);
    buffer.reset();
    EXPECT_NO_THROW(std::ignore = ctx.allocate<char>(32_MiB));
    EXPECT_LE(ctx.allocator()->stats().peak_reserved_bytes, 64_MiB);
  }
}

TEST_F(Shareable, CostsABudgetItsWholeChunk) {
  const Context ctx = context_on("pool");
  const auto parent = ctx.allocator();
  ctx.set_allocator(make_budget(parent, 5_MiB));
  auto first = ctx.allocate_shareable<char>(1);
  const auto second = ctx.allocate_shareable<char>(1);
  EXPECT_EQ(parent->stats().reserved_bytes, 4_MiB);
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, ctx.allocate_shareable<char>(1)),
              HasSubstr("whole chunk of 2.00 MiB"));
  first = {};
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 2_MiB);
}

TEST_F(Shareable, HasItsLabel) {
  const Context ctx = context_on("pool");
  const Label label("weights");
  const auto buffer = ctx.allocate_shareable<char>(4000);
  const Holder holder = ctx.allocator()->holders().at(0);
  EXPECT_EQ(holder.label, "weights");
  EXPECT_EQ(holder.live_bytes, 4000U);
}

TEST_F(Shareable, StaysShareableWhateverReplacesItsMemory) {
  const Context ctx = context_on("pool");
  auto buffer = ctx.allocate_shareable<int>(0);
  buffer.append({1, 2, 3});
  EXPECT_NO_THROW(std::ignore = share(buffer));
  buffer.reserve(10'000'000);
  buffer.shrink_to_fit();
  EXPECT_NO_THROW(std::ignore = share(buffer));
  EXPECT_EQ(buffer.to_host(), (std::vector{1, 2, 3}));
  EXPECT_NO_THROW(std::ignore = share(buffer.clone()));
  buffer.resize_and_discard(1000);
  EXPECT_NO_THROW(std::ignore = share(buffer));

  buffer = Buffer<int>::adopt(buffer.release(), 0, ctx.allocator(), ctx.stream());
  buffer.resize(2000);
  EXPECT_NO_THROW(std::ignore = share(buffer));
}

TEST_F(Shareable, IsNeverAGraphsReusedTemporary) {
  const Context ctx = context_on("pool");
  Capture capture(ctx.stream());
  const void* ordinary = ctx.allocate<char>(1_KiB).data();
  const void* shareable = ctx.allocate_shareable<char>(1_KiB).data();
  EXPECT_NE(shareable, ordinary);
  const auto first = ctx.allocate<char>(1_KiB);
  const auto second = ctx.allocate<char>(1_KiB);
  EXPECT_NE(first.data(), shareable);
  EXPECT_NE(second.data(), shareable);
  std::ignore = capture.end();
}

}  // namespace
}  // namespace quarry::test
