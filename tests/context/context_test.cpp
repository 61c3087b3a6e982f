#include <cstdint>
#include <limits>
#include <optional>
#include <thread>
#include <vector>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

class Contexts : public OnEachDevice {};
QUARRY_RUN_ON_EACH_DEVICE(Contexts);

TEST_P(Contexts, ShareEverythingWithTheirCopiesAndOnlyTheAllocatorWithOthers) {
  const Context context = Context::create(device());
  const Context copy = context;  // NOLINT(performance-unnecessary-copy-initialization)
  const Context other = Context::create(device());
  EXPECT_EQ(context.device(), device());
  EXPECT_EQ(copy, context);
  EXPECT_NE(other, context);
  EXPECT_TRUE(device().is_host() || other.stream().get() != context.stream().get());
  EXPECT_EQ(context.allocator(), default_allocator(device()));
  EXPECT_EQ(other.allocator(), default_allocator(device()));

  copy.set_allocator("direct");
  EXPECT_EQ(context.allocator()->spec(), "direct");
  EXPECT_EQ(other.allocator(), default_allocator(device()));
}

TEST_P(Contexts, HaveOneStandardContextPerDeviceOnTheLegacyStream) {
  std::vector<std::optional<Context>> seen(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(seen.size());
    for (auto& slot : seen) threads.emplace_back([&] { slot = Context::for_device(device()); });
  }
  const Context standard = Context::for_device(device());
  for (const auto& slot : seen) EXPECT_EQ(slot, standard);
  EXPECT_EQ(standard == Context::host(), device().is_host());
  EXPECT_EQ(standard.stream().get(), Stream::legacy(device()).get());
  EXPECT_EQ(standard.allocator(), default_allocator(device()));
}

TEST_P(Contexts, AlignBuffersForTheirTypeOrOnRequest) {
  struct alignas(4096) Page {
    char first;
  };
  const Context context = Context::create(device());
  context.set_allocator("pool");
  const auto bytes = context.allocate<char>(3);
  const auto pages = context.allocate<Page>(3);
  const auto wide = context.allocate<char>(3, 1_MiB);
  const auto narrow = context.allocate<Page>(3, 8);
  EXPECT_EQ(pages.size(), 3U);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(bytes.data()) % default_alignment, 0U);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pages.data()) % alignof(Page), 0U);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(wide.data()) % 1_MiB, 0U);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(narrow.data()) % alignof(Page), 0U);
  EXPECT_EQ(context.allocator()->stats().live_bytes, 6 + (6 * sizeof(Page)));
}

TEST_P(Contexts, RefuseACountWhoseSizeOverflows) {
  constexpr std::size_t count = (std::numeric_limits<std::size_t>::max() / 8) + 2;
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, Context::create(device()).allocate<double>(count)),
              HasSubstr(std::to_string(count)));
}

TEST_P(Contexts, KeepTheirAllocatorWhenANewOneIsRefused) {
  const Context context = Context::create(device());
  const auto before = context.allocator();
  EXPECT_THROW(context.set_allocator("puddle"), InvalidArgument);
  EXPECT_THROW(context.set_allocator("pool:limit=lots"), InvalidArgument);
  EXPECT_THROW(context.set_allocator(std::shared_ptr<Allocator>()), InvalidArgument);
  EXPECT_EQ(context.allocator(), before);
}

TEST(Context, RefusesAnAllocatorOrAStreamOfAnotherDevice) {
  QUARRY_NEEDS_GPUS(1);
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument,
                             Context::create(0).set_allocator(default_allocator(Device::host()))),
              ::testing::AllOf(HasSubstr("device 0"), HasSubstr("host")));
  EXPECT_THROW(std::ignore = Context::create(0, Stream::create(Device::host())), InvalidArgument);
}

TEST(Context, RunsOnAndWaitsForAStreamOfTheCallers) {
  QUARRY_NEEDS_GPUS(1);
  const RawStream raw = raw_stream();
  const Context context = Context::create(0, raw.get());
  context.set_allocator("pool");
  EXPECT_EQ(context.stream().get(), raw.get());
  const auto buffer = context.allocate<int>(1);
  write(0, raw.get(), fresh_pattern(buffer), slowly);
  context.synchronize();
  EXPECT_EQ(cudaStreamQuery(raw.get()), cudaSuccess);
}

TEST(Context, LeavesTheCurrentDeviceAndThePendingErrorAlone) {
  QUARRY_NEEDS_GPUS(2);
  const CurrentDevice current(0);
  ASSERT_EQ(cudaSetDevice(1000), cudaErrorInvalidDevice);
  for (const Context& context : {Context::create(1), Context::for_device(1)}) {
    std::ignore = context.allocate<int>(1000);
    std::ignore = Timer(context.stream()).elapsed();
    context.synchronize();
    context.allocator()->trim();
    EXPECT_EQ(current_device(), 0);
  }
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST(DefaultAllocator, FollowsTheEnvironmentOnGpusAndLastsWhileItIsHeld) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const auto default_with = [](const char* spec, Device device) {
      setenv("QUARRY_ALLOCATOR", spec, 1);
      return Context::create(device).allocator();
    };
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, default_with("puddle", 0)),
                ::testing::AllOf(HasSubstr("QUARRY_ALLOCATOR"), HasSubstr("puddle")));
    EXPECT_EQ(default_with("", 0)->spec(), "pool");
    EXPECT_EQ(default_with("async", Device::host())->spec(), "pool");

    auto held = default_with(" Async:limit=1GiB", 0);
    EXPECT_EQ(Spec(held->spec()).name(), "async");
    EXPECT_EQ(held->limit(), 1_GiB);
    EXPECT_EQ(default_with("direct", 0), held);
    const std::weak_ptr<Allocator> watched = std::exchange(held, nullptr);
    EXPECT_TRUE(watched.expired());
  });
}

}  // namespace
}  // namespace quarry::test
