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

TEST(DefaultPoolOfTheHost, RefusesASpecThatNoGpuWouldTake) {
  in_child([] {
    for (const auto& [spec, cause] : {std::pair{"pool,limit=1GiB", "is not of the form"},
                                      {"puddle", "unknown allocator strategy"},
                                      {"pool:chek", "unknown option"},
                                      {"async:limit=80", "has no unit"},
                                      {"async:limit=101%", "not a percentage"},
                                      {"async:initial=2GiB,limit=1GiB", "more than limit"},
                                      {"caching:max_cached=lots", "is not a size"},
                                      {"managed:prefetch=maybe", "neither on nor off"}}) {
      setenv("QUARRY_ALLOCATOR", spec, 1);
      EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, Context::create(Device::host())),
                  ::testing::AllOf(::testing::StartsWith("QUARRY_ALLOCATOR: "), HasSubstr(cause)));
    }
  });
}

TEST(DefaultPoolOfTheHost, TakesTheTraceButNotTheStrategyOrLimitFromTheEnvironment) {
  in_child([] {
    const std::string path = ::testing::TempDir() + "quarry-host-" + std::to_string(getpid());
    setenv("QUARRY_ALLOCATOR", ("async:limit=1KiB,trace=" + path).c_str(), 1);
    std::ignore = Context::host().allocate<char>(1234);
    std::string text;
    std::getline(std::ifstream(path), text, '\0');
    std::filesystem::remove(path);
    EXPECT_THAT(text, HasSubstr(",1234,0,host,\n"));
  });
}

}  // namespace
}  // namespace quarry::test
