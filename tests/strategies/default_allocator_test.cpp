#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

class DefaultPool : public OnEachDevice {};
QUARRY_RUN_ON_EACH_DEVICE(DefaultPool);

TEST_P(DefaultPool, LeavesABoundedCacheToItsNextUserAndOtherwiseLooksNew) {
  in_child([] {
    std::weak_ptr<Allocator> first;
    {
      const Context ctx = Context::create(device());
      first = ctx.allocator();
      ctx.allocator()->set_limit(2_GiB);
      ctx.allocator()->set_out_of_memory_handler([](std::size_t) -> bool { std::abort(); });
      std::ignore = ctx.allocate<char>(1_GiB);
    }
    EXPECT_TRUE(first.expired());

    const Context ctx = Context::create(device());
    const Stats stats = ctx.allocator()->stats();
    EXPECT_TRUE(stats.reserved_bytes > 64_MiB && stats.reserved_bytes <= 128_MiB)
        << stats.reserved_bytes;
    EXPECT_EQ(stats.peak_reserved_bytes, stats.reserved_bytes);
    EXPECT_EQ(stats.peak_live_bytes + stats.allocations + stats.deallocations, 0U);
    EXPECT_EQ(ctx.allocator()->limit(), std::nullopt);
    EXPECT_THROW(std::ignore = ctx.allocate<char>(65536_GiB), OutOfMemory);
    std::ignore = ctx.allocate<char>(64_MiB);
    EXPECT_EQ(ctx.allocator()->stats().peak_reserved_bytes, stats.reserved_bytes);
  });
}

TEST_P(DefaultPool, KeepsItsCacheAndItsLimitFromTheEnvironment) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", "pool:limit=64MiB,lasting_streams", 1);
    {
      const Context ctx = Context::create(device());
      ctx.allocator()->set_limit(1_GiB);
      std::ignore = ctx.allocate<char>(500_MiB);
    }
    const Context ctx = Context::create(device());
    const std::optional<std::size_t> limit = ctx.allocator()->limit();
    EXPECT_EQ(limit, device().is_host() ? std::nullopt : std::optional(64_MiB));
    EXPECT_GT(ctx.allocator()->stats().reserved_bytes, 0U);
    EXPECT_LE(ctx.allocator()->stats().reserved_bytes, limit.value_or(128_MiB));
  });
}

TEST_P(DefaultPool, TakesALimitInPercent) {
  const auto total = static_cast<double>(device().memory().total_bytes);
  const auto pool = make_allocator(device(), "pool:limit = 12.5 %");
  EXPECT_NEAR(static_cast<double>(pool->limit().value_or(0)), total / 8, 1);
  for (const std::string bad : {"101%", "-1%", "%", "nan%", "1e1%", "most%"}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(device(), "pool:limit=" + bad)),
                HasSubstr(bad + "\" is not a percentage"));
  }
}

TEST(DefaultPoolOfTheHost, IgnoresABadSpecUnlessItAsksForATrace) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", "pool,trace=run.csv", 1);
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, Context::host()), HasSubstr("is not of the form"));
    setenv("QUARRY_ALLOCATOR", "pool,limit=1", 1);
    EXPECT_EQ(Context::host().allocator()->spec(), "pool");
  });
}

TEST(DefaultPoolOfTheHost, TakesOnlyTheTraceFromTheEnvironment) {
  in_child([] {
    const std::string path = ::testing::TempDir() + "quarry-host-" + std::to_string(getpid());
    setenv("QUARRY_ALLOCATOR", ("async:limit=1,trace=" + path).c_str(), 1);
    std::ignore = Context::host().allocate<char>(1234);
    std::string text;
    std::getline(std::ifstream(path), text, '\0');
    std::filesystem::remove(path);
    EXPECT_THAT(text, HasSubstr(",1234,0,host,\n"));
  });
}

}  // namespace
}  // namespace quarry::test
