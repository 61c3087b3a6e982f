// The headers of quarry.hpp, with raw.hpp and the C API.

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>
#include <span>

#include <quarry/quarry.h>
#include <quarry/raw.hpp>

#include "common.hpp"

extern "C" const char* first_failure_in_c(int device);

namespace release {
namespace {

using quarry::Buffer, quarry::Extent, quarry::Layout, quarry::Stream, quarry::View;

static_assert(quarry::default_alignment >= 256);
static_assert(quarry::Copyable<int*> && !quarry::Copyable<Ints> && quarry::Real<double> &&
              !quarry::Real<int> && quarry::Number<char> && !quarry::Number<int*>);
static_assert(quarry::Viewable<Buffer<int>> && quarry::Writable<View<int>> &&
              !quarry::Writable<View<const int>> && quarry::CopyEnd<Ints> && !quarry::CopyEnd<int>);
static_assert(std::same_as<quarry::ElementOf<View<const int>>, const int> &&
              std::same_as<View<const int>::value_type, Buffer<int>::value_type> &&
              std::same_as<quarry::PitchedBuffer<int, 2>::value_type, int> &&
              std::same_as<quarry::Batch<int>::value_type, int> && View<int, 3>::rank == 3);
static_assert(std::movable<Buffer<int>> && std::movable<quarry::PitchedBuffer<int, 2>> &&
              std::movable<quarry::Batch<int>> && std::copyable<Context> && std::copyable<Stream> &&
              std::copyable<quarry::Event>);
static_assert(std::derived_from<quarry::Error, std::runtime_error> &&
              std::derived_from<quarry::OutOfMemory, std::bad_alloc>);

class Api : public OnEachDevice {};
RELEASE_ON_EACH_DEVICE(Api);

TEST(Errors, CarryTheirCause) {
  for (const auto& error : std::initializer_list<quarry::Error>{
           InvalidArgument("why"), quarry::Unsupported("why"), quarry::DeviceLost("why")}) {
    EXPECT_STREQ(error.what(), "why");
  }
  const quarry::OutOfMemory full(7, "why");
  EXPECT_TRUE(full.requested_bytes() == 7 && full.what() == std::string("why"));
  EXPECT_EQ(quarry::CudaError(cudaErrorNotReady, "testing").code(), cudaErrorNotReady);
  EXPECT_NO_THROW(quarry::check_cuda(cudaSuccess, "testing"));
  EXPECT_THROW(quarry::check_cuda(cudaErrorInvalidValue, "testing"), quarry::CudaError);
}

TEST(Specs, ParseNamesSizesAndFlags) {
  const quarry::Spec spec(" Pool : Limit = 2KiB, check, poison=no");
  const quarry::Spec::Options& options = spec.options();
  EXPECT_TRUE(spec.name() == "pool" && spec.text("limit") == "2KiB" && spec.size("limit") == 2048U);
  EXPECT_TRUE(spec.flag("check") == true && spec.flag("poison") == false && !spec.text("trace"));
  EXPECT_EQ(quarry::Spec(spec.to_string()).options(), options);
  for (const std::string word : {"on", "true", "yes", "1", "off", "false", "no", "0"}) {
    const bool on = word == "on" || word == "true" || word == "yes" || word == "1";
    EXPECT_EQ(quarry::Spec("pool:check=" + word).flag("check"), on);
  }
  std::size_t binary = 1;
  std::size_t decimal = 1;
  for (const std::string unit : {"k", "M", "G", "T"}) {
    EXPECT_EQ(quarry::parse_size("1" + unit), binary *= 1024);
    EXPECT_EQ(quarry::parse_size("1.5 " + unit + "iB"), binary / 2 * 3);
    EXPECT_EQ(quarry::parse_size("1" + unit + "B"), decimal *= 1000);
  }
  EXPECT_EQ(quarry::parse_size(quarry::format_size(3 * mib)), quarry::parse_size("3145728"));
  EXPECT_THROW(static_cast<void>(quarry::parse_size("many")), InvalidArgument);
  EXPECT_THROW(Context::host().set_allocator("pool:no-such-option"), InvalidArgument);
}

TEST(Specs, EveryStrategyAndOptionIsListed) {
  std::vector<std::string> listed;
  for (const quarry::Option& option : quarry::common_options()) listed.push_back(option.name);
  for (const quarry::Strategy& strategy : quarry::strategies()) {
    listed.push_back(strategy.name);
    for (const auto& option : strategy.options) listed.push_back(strategy.name + ":" + option.name);
    if (strategy.name != "users-own") continue;
    EXPECT_EQ(strategy.make(Device::host(), quarry::Spec("users-own"))->spec(), "custom");
    EXPECT_THROW(quarry::register_strategy(strategy), InvalidArgument);
  }
  for (const char* name : {"limit", "check", "poison", "trace", "direct", "pinned", "pool:initial",
                           "pool:sanitize", "async:initial", "caching:max_cached",
                           "caching:sanitize", "managed:prefetch", "users-own:manual"}) {
    EXPECT_EQ(std::ranges::count(listed, name), 1) << name;
  }
}

TEST(Log, LevelIsSetFromCode) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto log_at = [](const char* level) {
    for (const char* name : {"trace", "debug", "warn", "error", "critical", level}) {
      quarry::set_log_level(name);
    }
    Context::host().set_allocator("direct");
    std::_Exit(0);
  };
  EXPECT_EXIT(log_at("info"), testing::ExitedWithCode(0), ".");
  EXPECT_EXIT(log_at("off"), testing::ExitedWithCode(0), "^$");
  EXPECT_THROW(quarry::set_log_level("loud"), InvalidArgument);
}

TEST(Layouts, PlaceElements) {
  Extent<2> extent;
  extent[0] = 3, extent[1] = 2;
  const Layout<int, 3> volume({3, 2, 2}, 16, 48);
  EXPECT_TRUE(volume.extent() == Extent(3, 2, 2) && volume.extent()[0] == 3 && volume.size() == 12);
  EXPECT_TRUE(volume.pitch(1) == 16 && volume.pitch(2) == 48 && volume.padded_bytes() == 96);
  EXPECT_EQ(volume.offset({1, 1, 1}), 68U);
  using Plane = Layout<int, 2>;
  EXPECT_TRUE(Plane(extent) == Plane(extent, 12) && Plane().size() == 0);
  EXPECT_TRUE(Plane::padded(extent, 64).pitch(1) == 64 &&
              Plane::padded(extent).pitch(1) % 256 == 0);
  EXPECT_THROW(Plane(extent, 8), InvalidArgument);
}

TEST(Views, NarrowAndRecastHostMemory) {
  Ints values{0, 1, 2, 3, 4, 5};
  const View<int> all(values.data(), 6);
  const View<const int, 2> grid = all.reshaped(Layout<int, 2>({3, 2}));
  EXPECT_TRUE(all[4] == 4 && grid(1, 1) == 4 && grid.slice(1)[2] == 5 && View<int>().empty());
  EXPECT_TRUE(grid.subview({1, 1}, {2, 1})(0, 0) == 4 && grid.extent() == Extent(3, 2));
  EXPECT_TRUE(all.as<std::byte>().size() == 24 && all.stream() == nullptr);
  EXPECT_EQ((View<int, 2>(values.data(), grid.layout()).data()), values.data());
  const std::span<int> span = all;
  EXPECT_EQ(span.back(), 5);
  EXPECT_THROW(static_cast<void>(all.subview(4, 3)), InvalidArgument);
}

TEST_P(Api, DevicesDescribeThemselves) {
  const quarry::DeviceGuard guard(device());
  const quarry::DeviceProperties about = device().properties();
  const quarry::MemoryInfo memory = device().memory();
  EXPECT_TRUE(!about.name.empty() && about.total_bytes > 0 && about.multiprocessors > 0);
  EXPECT_TRUE(memory.free_bytes <= memory.total_bytes && !device().to_string().empty());
  EXPECT_TRUE(device().is_host() == on_host() && Device::gpus().empty() != has_gpu());
  EXPECT_EQ(about.compute_major + about.compute_minor == 0, on_host());
  EXPECT_TRUE(on_host() ? about.virtual_memory && !about.memory_pools && !about.managed_memory
                        : Device::current().ordinal() == 0);
}

TEST_P(Api, StreamsAndEventsOrderWork) {
  const Stream stream = Stream::create(device());
  Stream other = Stream::legacy(device());
  EXPECT_TRUE(other != stream && other == Context::for_device(device()).stream());
  other = Stream::borrow(device(), stream);
  const cudaStream_t handle = stream;
  EXPECT_TRUE(other == stream && handle == stream.get() && (handle == nullptr) == on_host());
  EXPECT_TRUE(quarry::StreamRef(stream).get() == handle && stream.device() == device());
  EXPECT_EQ(static_cast<cudaStream_t>(quarry::StreamRef(cudaStream_t{})), cudaStreamLegacy);
  quarry::Timer timer(stream);
  timer.restart();
  const quarry::Event first(stream);
  const quarry::Event second(stream);
  Stream::legacy(device()).wait(second);
  second.synchronize();
  stream.synchronize();
  EXPECT_TRUE(first.done() && !stream.capturing() && (first.get() == nullptr) == on_host());
  EXPECT_TRUE(second.since(first).count() >= 0 && timer.elapsed().count() >= 0);
}

TEST_P(Api, ASwapLeavesBuffersWithTheirAllocator) {
  const Context ctx = Context::create(device(), Stream::create(device()));
  EXPECT_TRUE(ctx.device() == device() && ctx.allocator() == quarry::default_allocator(device()));
  EXPECT_TRUE(ctx != Context::host() && Context::host() == Context::for_device(Device::host()));
  const auto first = quarry::make_allocator(device(), "pool");
  ctx.set_allocator(first);
  auto buffer = ctx.allocate<char>(1000, 4096);
  ctx.set_allocator("direct");
  ctx.synchronize();
  EXPECT_TRUE(buffer.allocator() == first && is_multiple(buffer.data(), 4096));
  buffer = {};
  EXPECT_TRUE(first->stats().deallocations == 1 && ctx.allocator()->spec() == "direct");
}

TEST_P(Api, EveryStrategyAllocatesAndCounts) {
  std::vector<std::string> specs{"pool",      "pool:initial=4MiB", "pool:sanitize=off",   "direct",
                                 "users-own", "users-own:manual",  "users-own:manual=off"};
  if (!on_host()) {
    specs.insert(specs.end(),
                 {"async", "async:initial=4MiB", "caching", "caching:max_cached=1MiB",
                  "caching:sanitize", "pool:sanitize", "pinned", "managed", "managed:prefetch"});
  }
  for (const std::string& spec : specs) {
    SCOPED_TRACE(spec);
    const Context ctx = context(spec);
    quarry::Allocator& allocator = *ctx.allocator()->shared_from_this();
    EXPECT_EQ(allocator.allocate(0, ctx.stream()), nullptr);
    void* block = allocator.allocate(1000, ctx.stream());
    void* wide = allocator.allocate(24, cudaStream_t{}, 1024);
    EXPECT_TRUE(is_multiple(block, 256) && is_multiple(wide, 1024));
    allocator.use_on(block, Stream::legacy(device()));
    allocator.enable_peer_access(allocator.device());
    EXPECT_TRUE(allocator.stats().live_bytes == 1024 && allocator.stats().reserved_bytes >= 1024);
    allocator.deallocate(block, 1000, ctx.stream());
    allocator.deallocate(wide, 24, cudaStream_t{}, 1024);
    allocator.trim();
    const quarry::Stats stats = allocator.stats();
    EXPECT_TRUE(stats.live_bytes == 0 && stats.allocations == 2 && stats.deallocations == 2);
    EXPECT_TRUE(stats.peak_live_bytes >= 1024 && stats.peak_reserved_bytes >= 1024);
    EXPECT_TRUE(!spec.starts_with("users") || (stats.moved_bytes > 0 && stats.reserved_bytes == 0));
    EXPECT_EQ(ctx.upload({1, 2}).to_host(), Ints({1, 2}));
  }
}

TEST_P(Api, ALimitAsksTheHandlerAndThenThrows) {
  for (const char* spec : {"pool:limit=64M", "users-own:limit=64M", "users-own:limit=64M,manual"}) {
    const Context ctx = context(spec);
    EXPECT_EQ(ctx.allocator()->limit(), 64 * mib);
    auto cache = ctx.allocate<char>(40 * mib);
    EXPECT_THROW(static_cast<void>(ctx.allocate<char>(40 * mib)), quarry::OutOfMemory);
    const quarry::Allocator::OutOfMemoryHandler handler = [&](std::size_t bytes) {
      return bytes == 40 * mib && !std::exchange(cache, {}).empty();
    };
    ctx.allocator()->set_out_of_memory_handler(handler);
    const auto needed = ctx.allocate<char>(40 * mib);
    ctx.allocator()->set_out_of_memory_handler({});
    ctx.allocator()->set_limit(std::nullopt);
    EXPECT_TRUE(cache.empty() && !ctx.allocate<char>(40 * mib).empty()) << spec;
  }
}

TEST_P(Api, CheckAndPoisonShowMistakes) {
  using enum quarry::Misuse::Kind;
  EXPECT_EQ(context("pool:poison").allocate<int>(2).to_host(), Ints({-1, -1}));
  std::vector<quarry::Misuse> found;
  int foreign = 0;
  {
    const Context ctx = context("pool:check");
    const quarry::Allocator::MisuseHandler handler = [&](const auto& bug) { found.push_back(bug); };
    ctx.allocator()->set_misuse_handler(handler);
    const quarry::Label outer("model");
    const quarry::Label inner("layer");
    char* block = ctx.allocate<char>(100).release();
    static_cast<void>(ctx.allocate<char>(50).release());
    ctx.upload(ctx.view(block + 100, 2), std::string("ab"));
    ctx.allocator()->deallocate(&foreign, 4, ctx.stream());
    ctx.allocator()->deallocate(block, 99, ctx.stream());
    ctx.allocator()->deallocate(block, 100, ctx.stream());
  }
  for (const auto kind : {foreign_pointer, wrong_size, overrun, double_free, leak}) {
    ASSERT_EQ(std::ranges::count(found, kind, &quarry::Misuse::kind), 1) << static_cast<int>(kind);
  }
  EXPECT_TRUE(found.front().pointer == &foreign && !found.front().message.empty());
  EXPECT_TRUE(found.back().bytes == 50 && found.back().label == "model/layer");
}

TEST_P(Api, ATraceStartsWithTheSixColumnsOfRmm) {
  const std::string stem = testing::TempDir() + "quarry-release-" + GetParam();
  static_cast<void>(context("pool:trace=" + stem + "%p.csv").allocate<char>(1234));
  const std::string path = stem + std::to_string(getpid()) + ".csv";
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  std::filesystem::remove(path);
  EXPECT_TRUE(text.starts_with("Thread,Time,Action,Pointer,Size,Stream")) << text;
  for (const char* cell : {",allocate,0x", ",free,0x", ",1234,"}) {
    EXPECT_NE(text.find(cell), std::string::npos) << text;
  }
}

TEST_P(Api, BuffersResizeAndChangeHands) {
  const Context ctx = context();
  Buffer<int> buffer = ctx.upload({1, 2, 3});
  buffer.reserve(8);
  buffer.resize(2);
  buffer.use_on(Stream::legacy(device()));
  EXPECT_TRUE(buffer.capacity() == 8 && buffer.size() == 2 && buffer.size_bytes() == 8);
  buffer.shrink_to_fit();
  Buffer<int> other;
  buffer.clone().swap(other);
  buffer.resize_and_discard(3);
  buffer.zero();
  EXPECT_EQ(buffer.to_host(), Ints({0, 0, 0}));
  const auto adopted = Buffer<int>::adopt(other.release(), 2, ctx.allocator(), ctx.stream());
  EXPECT_EQ(adopted.to_host(), Ints({1, 2}));
  adopted.fill(7);
  EXPECT_EQ(adopted.to_host(), Ints({7, 7}));
  const std::span<const int> span = adopted;
  EXPECT_TRUE(other.empty() && span.data() + 1 == adopted.view(1, 1).data());
  EXPECT_TRUE(*adopted.view().stream() == ctx.stream() && adopted.stream() == ctx.stream());
}

TEST_P(Api, PitchedBuffersAndBatchesHaveAlignedRows) {
  const Context ctx = context();
  quarry::PitchedBuffer<int, 2> image;
  image = ctx.allocate<int>(Extent{3, 2});
  image.use_on(ctx.stream());
  image.zero();
  ctx.ascending(image.view({1, 0}, {2, 2}), 1);
  const auto clone = image.clone();
  EXPECT_EQ(clone.to_host(), Ints({0, 1, 2, 0, 3, 4}));
  EXPECT_TRUE(clone.size() == 6 && !clone.empty() && clone.extent() == clone.view().extent());
  const quarry::ByteBuffer& storage = clone.storage();
  EXPECT_TRUE(clone.layout().pitch(1) % 256 == 0 && storage.size() >= 512);
  const auto volume = ctx.allocate(Layout<int, 3>({1, 2, 2}, 16), 1024);
  volume.fill(5);
  EXPECT_TRUE(volume.to_host() == Ints(4, 5) && is_multiple(volume.data(), 1024));

  quarry::Batch<int> batch;
  batch = ctx.allocate_batch<int>(2, 3);
  batch.use_on(batch.storage().stream());
  ctx.ascending(batch);
  const quarry::Batch<int> twin = batch.host_twin();
  quarry::copy(twin, batch);
  EXPECT_EQ(batch.to_host(), std::vector<Ints>({{0, 1, 2}, {3, 4, 5}}));
  EXPECT_TRUE(twin[1][2] == 5 && twin.view()(0, 1) == 3 && twin.size() == 2 && twin.length() == 3);
  std::vector<int*> table(2);
  quarry::copy(table, ctx.view(batch.device_table(), 2));
  EXPECT_TRUE(table == batch.host_table() && is_multiple(table[1], 256) && !batch.empty());
}

TEST_P(Api, UploadsAndCopiesTakeAnyRange) {
  const Context ctx = context();
  const Ints values{1, 2, 3, 4};
  const auto buffer = ctx.upload(values);
  EXPECT_EQ(ctx.upload(values.data(), 2).to_host(), Ints({1, 2}));
  EXPECT_EQ(ctx.upload<int>(std::list{1.5, 2.5}).to_host(), Ints({1, 2}));
  std::vector<Ints> rows(2, Ints(2));
  quarry::copy(rows, ctx.view(buffer.data(), Layout<int, 2>({2, 2})));
  EXPECT_EQ(rows[1], Ints({3, 4}));
  quarry::copy(buffer, std::list{5, 6, 7, 8});
  quarry::copy(buffer.view(0, 1), buffer.view(3, 1), ctx.stream());
  const auto bare =
      on_host() ? quarry::StreamRef(ctx.stream()) : quarry::StreamRef(ctx.stream().get());
  quarry::copy(buffer.view(1, 1), buffer.view(2, 1), bare);
  quarry::prefetch(buffer, Device::host());
  EXPECT_EQ(buffer.to_host(), Ints({8, 7, 7, 8}));
  EXPECT_THROW(quarry::copy(buffer, Ints(3)), InvalidArgument);

  const quarry::StagingOptions usual = quarry::staging_options();
  quarry::set_staging_options({.pinned_bytes = mib, .threads = 2, .threshold_bytes = mib / 2});
  const quarry::StagingOptions now = quarry::staging_options();
  EXPECT_TRUE(now.pinned_bytes == mib && now.threads == 2 && now.threshold_bytes == mib / 2);
  EXPECT_TRUE(ctx.upload(Ints(mib, 9)).to_host() == Ints(mib, 9));
  quarry::set_staging_options(usual);
}

TEST_P(Api, RawBlocksAreFreedByPointerAlone) {
  const Context ctx = context();
  void* plain = quarry::allocate_raw(ctx, 100);
  void* wide = quarry::allocate_raw(ctx, 100, std::align_val_t{4096});
  void* ordered = quarry::allocate_raw(ctx, 100, ctx.stream());
  const quarry::RawBlock block = quarry::find_raw(plain).value();
  EXPECT_TRUE(block.bytes == 100 && block.allocator == ctx.allocator() && is_multiple(wide, 4096));
  EXPECT_TRUE(quarry::free_raw(plain) && quarry::free_raw(wide));
  EXPECT_TRUE(quarry::free_raw(ordered, ctx.stream()));
  EXPECT_FALSE(quarry::free_raw(plain) || quarry::find_raw(plain));
}

TEST_P(Api, WorksFromC) {
  EXPECT_STREQ(first_failure_in_c(on_host() ? QUARRY_HOST : 0), "");
  EXPECT_EQ(quarry_trim(QUARRY_CURRENT_GPU) == QUARRY_SUCCESS, has_gpu());
}

}  // namespace
}  // namespace release
