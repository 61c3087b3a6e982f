// What the manual shows of devices, streams, allocators, debugging, raw blocks and the C API.

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>

#include <quarry/quarry.h>
#include <quarry/raw.hpp>

#include "common.hpp"

extern "C" const char* first_failure_in_c(int device);

namespace release {
namespace {

using quarry::Stream;

template <class... Errors>
constexpr bool derive_from_error = (std::derived_from<Errors, quarry::Error> && ...);

static_assert(
    derive_from_error<InvalidArgument, quarry::Unsupported, quarry::DeviceLost, quarry::CudaError>);
static_assert(std::derived_from<quarry::Error, std::exception> &&
              std::derived_from<quarry::OutOfMemory, std::bad_alloc>);
static_assert(std::copyable<Context>);

class Api : public OnEachDevice {};
RELEASE_ON_EACH_DEVICE(Api);
class GpuApi : public OnGpu {};

bool fits(const Context& ctx, std::size_t bytes) try {
  return ctx.allocate<char>(bytes).size() == bytes;
} catch (const quarry::OutOfMemory&) {
  return false;
}

TEST(Errors, CheckCudaThrowsForAFailure) {
  EXPECT_NO_THROW(quarry::check_cuda(cudaSuccess, "testing"));
  EXPECT_THROW(quarry::check_cuda(cudaErrorInvalidValue, "testing"), quarry::CudaError);
}

TEST(Devices, TheHostDeviceIsNeverChosenUnasked) {
  EXPECT_NE(Device::gpus().empty(), has_gpu());
  EXPECT_THROW(static_cast<void>(Context::create(static_cast<int>(Device::gpus().size()))),
               quarry::Error);
  EXPECT_TRUE(Context::host().device().is_host());
}

TEST(Specs, TakeAnyLetterCaseAndEveryUnit) {
  const auto expect_limit = [](const std::string& size, std::size_t bytes) {
    const Context ctx = Context::create(Device::host());
    ctx.set_allocator(" Direct : Limit = " + size);
    EXPECT_TRUE(fits(ctx, bytes - 1024) && !fits(ctx, bytes + 1024)) << size;
  };
  for (const char* size : {"67108864", "65536KiB", "65536K", "64MiB", "64m", "64 M"}) {
    expect_limit(size, 64 * mib);
  }
  for (const char* size : {"64000kB", "64MB"}) expect_limit(size, 64'000'000);
  for (const std::string size : {"1GiB", "1G", "1GB", "1TiB", "1T", "1TB", "80%"}) {
    EXPECT_NE(quarry::make_allocator(Device::host(), "pool:limit=" + size), nullptr);
  }
}

TEST(Log, LevelIsSetFromCode) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto make_an_allocator_at = [](const char* level) {
    quarry::set_log_level(level);
    Context::host().set_allocator("direct");
    std::_Exit(0);
  };
  EXPECT_EXIT(make_an_allocator_at("info"), testing::ExitedWithCode(0), "direct");
  EXPECT_EXIT(make_an_allocator_at("debug"), testing::ExitedWithCode(0), "direct");
}

TEST_F(GpuApi, AGuardMakesADeviceCurrent) {
  const quarry::DeviceGuard guard(Device(0));
  EXPECT_EQ(Device::current().ordinal(), 0);
  EXPECT_NO_THROW(static_cast<void>(Device::current().properties()));
}

TEST_P(Api, ABufferIsUsedOnASecondStream) {
  const Context ctx = Context::create(device(), Stream::create(device()));
  const Context reader = Context::create(ctx.device());
  quarry::Timer timer(reader.stream());
  timer.restart();
  auto result = reader.allocate<int>(3);
  {
    auto data = ctx.ascending<int>(3);
    reader.stream().wait(quarry::Event(ctx.stream()));
    data.use_on(reader.stream());
    quarry::copy(result, data, reader.stream());
  }
  reader.synchronize();
  EXPECT_EQ(result.to_host(), Ints({0, 1, 2}));
  EXPECT_GE(timer.elapsed().count(), 0);
}

TEST_F(GpuApi, AContextAndAnAllocatorTakeABareStream) {
  const Stream owner = Stream::create(0);
  const cudaStream_t bare = owner;
  const Context ctx = Context::create(0, bare);
  EXPECT_EQ(static_cast<cudaStream_t>(ctx.stream()), bare);
  const auto allocator = ctx.allocator();
  allocator->deallocate(allocator->allocate(100, bare), 100, Stream::borrow(0, bare));
  EXPECT_EQ(allocator->stats().live_bytes, 0U);
  EXPECT_EQ(static_cast<cudaStream_t>(Context::for_device(0).stream()), cudaStreamLegacy);
}

TEST_F(GpuApi, BuffersAndFactoriesWorkInACapture) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("pool");
  auto output = ctx.allocate<int>(2);
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(ctx.stream(), cudaStreamCaptureModeGlobal), cudaSuccess);
  {
    auto temporary = ctx.fill(2, 7);
    quarry::copy(output, temporary, ctx.stream());
  }
  EXPECT_THROW(ctx.synchronize(), quarry::Unsupported);
  ASSERT_EQ(cudaStreamEndCapture(ctx.stream(), &graph), cudaSuccess);
  cudaGraphExec_t executable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
  EXPECT_EQ(cudaGraphLaunch(executable, ctx.stream()), cudaSuccess);
  EXPECT_EQ(output.to_host(), Ints({7, 7}));
  EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

TEST_P(Api, ASwapLeavesBuffersWithTheirAllocator) {
  const Context ctx = Context::create(device());
  const std::shared_ptr<quarry::Allocator> first = quarry::make_allocator(ctx.device(), "pool");
  ctx.set_allocator(first);
  auto before = ctx.fill(1000, 1.0F);
  ctx.set_allocator("direct:limit=64MiB");
  const auto after = ctx.fill(1000, 2.0F);
  EXPECT_TRUE(before.allocator() == first && after.allocator() == ctx.allocator());
  before = {};
  EXPECT_TRUE(first->stats().live_bytes == 0 && ctx.allocator()->stats().live_bytes == 4000);
}

TEST_P(Api, EveryStrategyAndOptionAllocatesAndCounts) {
  std::vector<std::string> specs{"pool",      "pool:initial=4MiB", "pool:sanitize=off",
                                 "direct",    "pool:check,poison", "pool:lasting_streams",
                                 "users-own", "users-counted"};
  if (!on_host()) {
    specs.insert(specs.end(),
                 {"async", "async:initial=4MiB", "caching", "caching:max_cached=1MiB",
                  "caching:sanitize", "pool:sanitize", "pinned", "managed", "managed:prefetch"});
  }
  for (const std::string& spec : specs) {
    SCOPED_TRACE(spec);
    const Context ctx = context(spec);
    const std::shared_ptr<quarry::Allocator> allocator = ctx.allocator();
    allocator->enable_peer_access(ctx.device());
    void* memory = allocator->allocate(4096, ctx.stream());
    EXPECT_TRUE(is_multiple(memory, 256));
    EXPECT_TRUE(allocator->stats().live_bytes == 4096 && allocator->stats().reserved_bytes >= 4096);
    allocator->deallocate(memory, 4096, ctx.stream());
    allocator->trim();
    const quarry::Stats stats = allocator->stats();
    EXPECT_TRUE(stats.live_bytes == 0 && stats.allocations == 1 && stats.deallocations == 1);
    EXPECT_TRUE(stats.peak_live_bytes == 4096 && stats.peak_reserved_bytes >= 4096);
    EXPECT_EQ(stats.moved_bytes, 0U);
    allocator->reset_peaks();
    EXPECT_EQ(allocator->stats().peak_live_bytes, 0U);
    EXPECT_EQ(ctx.upload(Ints{1, 2}).to_host(), Ints({1, 2}));
  }
}

TEST_P(Api, ALimitAsksTheHandlerAndThenThrows) {
  for (const std::string name : {"pool", "users-own", "users-counted"}) {
    const Context ctx = context(name + ":limit=64MiB");
    auto cache = ctx.allocate<char>(40 * mib);
    EXPECT_FALSE(fits(ctx, 40 * mib)) << name;
    ctx.allocator()->set_out_of_memory_handler([&](std::size_t /*bytes*/) {
      if (cache.empty()) return false;
      cache = {};
      return true;
    });
    EXPECT_TRUE(fits(ctx, 40 * mib) && cache.empty()) << name;
  }
}

TEST_P(Api, ABudgetLimitsAndCountsItsOwnBlocks) {
  const Context ctx = context();
  const Context query = Context::create(ctx.device());
  query.set_allocator(quarry::make_budget(ctx.allocator(), 1 << 20));
  const auto rows = query.allocate<char>(600'000);
  EXPECT_FALSE(fits(query, 600'000));
  EXPECT_EQ(query.allocator()->stats().peak_live_bytes, 600'000U);
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 600'000U);
}

TEST_P(Api, CheckAndPoisonShowMistakes) {
  EXPECT_EQ(context("pool:poison").allocate<int>(2).to_host(), Ints({-1, -1}));
  const Context ctx = context("pool:check");
  const auto found = std::make_shared<std::vector<quarry::Misuse>>();
  ctx.allocator()->set_misuse_handler(
      [found](const quarry::Misuse& bug) { found->push_back(bug); });
  void* block = ctx.allocator()->allocate(100, ctx.stream());
  ctx.allocator()->deallocate(block, 100, ctx.stream());
  EXPECT_EQ(found->size(), 0U);
  ctx.allocator()->deallocate(block, 100, ctx.stream());
  EXPECT_EQ(found->size(), 1U);
}

TEST_P(Api, LabelsNameTheHolders) {
  const Context ctx = context();
  const quarry::Label model("model");
  const quarry::Label layer("attention");
  const auto weights = ctx.allocate<float>(1000);
  int count = 0;
  for (const quarry::Holder& holder : ctx.allocator()->holders()) {
    EXPECT_EQ(holder.label, "model/attention");
    EXPECT_TRUE(holder.live_bytes == 4000 && holder.bytes_at_peak == 4000);
    ++count;
  }
  EXPECT_EQ(count, 1);
}

TEST_P(Api, ATraceStartsWithTheColumnsOfRmmAndThenDeviceAndLabel) {
  const std::string stem = testing::TempDir() + "quarry-release-" + GetParam();
  {
    const quarry::Label label("model");
    EXPECT_TRUE(fits(context("pool:trace=" + stem + "%p.csv"), 1234));
  }
  const std::string path = stem + std::to_string(getpid()) + ".csv";
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  std::filesystem::remove(path);
  EXPECT_TRUE(text.starts_with("Thread,Time,Action,Pointer,Size,Stream,Device,Label")) << text;
  for (const char* cell : {",allocate,0x", ",free,0x", ",1234,", ",\"model\""}) {
    EXPECT_NE(text.find(cell), std::string::npos) << text;
  }
}

TEST_P(Api, RawBlocksAreFreedByPointerAlone) {
  const Context ctx = context();
  void* anywhere = quarry::allocate_raw(ctx, 1024);
  void* ordered = quarry::allocate_raw(ctx, 1024, ctx.stream());
  void* of_the_device = quarry::allocate_raw(device(), 1024);
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 2048U);
  ctx.set_allocator("direct");
  EXPECT_TRUE(quarry::free_raw(anywhere) && quarry::free_raw(ordered));
  EXPECT_TRUE(quarry::free_raw(of_the_device));
  EXPECT_FALSE(quarry::free_raw(anywhere));
}

TEST_P(Api, WorksFromC) {
  EXPECT_STREQ(first_failure_in_c(on_host() ? QUARRY_HOST : 0), "");
  EXPECT_EQ(quarry_trim(QUARRY_CURRENT_GPU) == QUARRY_SUCCESS, has_gpu());
}

}  // namespace
}  // namespace release
