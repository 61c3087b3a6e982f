// Buffers that grow in place, and `append`.

#include <list>
#include <random>
#include <vector>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;

/// A buffer whose every part has a pattern of its own.
class Column {
 public:
  explicit Column(const Context& context) : buffer(context.allocate<char>(0)) {}

  void grow(std::size_t bytes) {
    const std::size_t start = buffer.size();
    buffer.resize(start + bytes);
    const Pattern part = fresh_pattern(buffer.data() + start, bytes);
    parts_.emplace_back(start, part);
    write(device(), buffer.stream(), part);
  }

  void check_all() const {
    for (auto [start, part] : parts_) {
      part.pointer = buffer.data() + start;
      check(device(), buffer.stream(), part);
    }
  }

  Buffer<char> buffer;

 private:
  [[nodiscard]] Device device() const { return buffer.stream().device(); }

  std::vector<std::pair<std::size_t, Pattern>> parts_;
};

class Growth : public OnEachDevice {
 protected:
  static Context context(const char* spec) {
    Context made = Context::create(device());
    made.set_allocator(spec);
    return made;
  }

  static void expect_all_returned(const Context& context) {
    EXPECT_EQ(mismatches(device()), 0U);
    context.allocator()->trim();
    const Stats stats = context.allocator()->stats();
    EXPECT_EQ(stats.live_bytes + stats.reserved_bytes, 0U);
    EXPECT_EQ(stats.allocations, stats.deallocations);
  }
};
QUARRY_RUN_ON_EACH_DEVICE(Growth);

TEST_P(Growth, NeedsNoRoomForTwo) {
  for (const bool has_neighbours : {false, true}) {
    const Context ctx = context("pool:limit=256MiB");
    {
      const auto before = ctx.allocate<char>(has_neighbours ? 5_MiB + 256 : 0);
      Column column(ctx);
      column.grow(130_MiB + 1_KiB);
      const auto after = ctx.allocate<char>(has_neighbours ? 5_MiB : 0);
      const Pattern neighbour = fresh_pattern(after);
      write(device(), ctx.stream(), neighbour);
      column.grow(1_MiB);
      column.grow(100_MiB);
      column.check_all();
      check(device(), ctx.stream(), neighbour);
      EXPECT_EQ(ctx.allocator()->stats().peak_live_bytes,
                column.buffer.size() + before.size() + after.size());
    }
    expect_all_returned(ctx);
  }
}

TEST_P(Growth, ThatIsRefusedLeavesTheBufferAsItWas) {
  const Context ctx = context("pool:limit=64MiB");
  {
    Column column(ctx);
    column.grow(40_MiB);
    EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, column.buffer.resize(65_MiB)),
                HasSubstr("limit of 64"));
    EXPECT_THROW(column.buffer.resize(std::size_t{1} << 60U), OutOfMemory);
    EXPECT_EQ(column.buffer.capacity(), 40_MiB);
    column.grow(24_MiB);
    column.check_all();
  }
  expect_all_returned(ctx);
}

TEST_P(Growth, TakesWhatAnotherBusyStreamHasCached) {
  const Context ctx = context("pool:limit=128MiB");
  {
    Column column(ctx);
    column.grow(40_MiB);
    const Context other = Context::create(device());
    other.set_allocator(ctx.allocator());
    {
      const auto cached = other.allocate<char>(80_MiB);
      write(device(), other.stream(), fresh_pattern(cached), slowly);
    }
    column.grow(70_MiB);
    column.check_all();
  }
  expect_all_returned(ctx);
}

TEST_P(Growth, OfSeveralBuffersAmongOtherBlocksKeepsEveryByte) {
  for (unsigned seed = 1; seed <= (device().is_host() ? 3 : 20); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Context first = context(seed % 2 == 0 ? "pool" : "pool:limit=2GiB");
    const Context second = Context::create(device());
    second.set_allocator(first.allocator());
    std::vector<Column> columns;
    for (int i = 0; i < 8; ++i) columns.emplace_back(i % 2 == 0 ? first : second);
    for (int step = 0; step < 200; ++step) {
      Column& column = columns[random() % columns.size()];
      if (random() % 6 == 0 || column.buffer.size() > 100_MiB) {
        column.check_all();
        column = Column(random() % 2 == 0 ? first : second);
      }
      column.grow(4 * (1 + random() % (random() % 2 == 0 ? 4_MiB : 64_KiB)));
      if (step % 50 == 49) first.allocator()->trim();
    }
    for (const Column& column : columns) column.check_all();
    EXPECT_GT(first.allocator()->stats().moved_bytes, 0U);
    columns.clear();
    expect_all_returned(first);
  }
}

TEST_P(Growth, ByAppendsReservesLittleMoreThanIsLive) {
  const Context ctx = context("pool");
  const std::size_t batches = device().is_host() ? 64 : 256;
  const auto batch = ctx.allocate<char>(8_MiB);
  Pattern pattern = fresh_pattern(batch);
  write(device(), ctx.stream(), pattern);
  auto all = ctx.allocate<char>(0);
  for (std::size_t i = 0; i < batches; ++i) all.append(batch);
  EXPECT_TRUE(holds(device(), ctx.stream(), {all.data(), batches * 8_MiB, pattern.value}));
  EXPECT_LE(ctx.allocator()->stats().peak_reserved_bytes, all.size() * 1.04 + 32_MiB);
}

TEST_P(Growth, ByAppendsEvictsNothingForItsSpareRoom) {
  const Context ctx = context("pool:limit=64MiB");
  auto buffer = ctx.allocate<char>(63_MiB);
  int evictions = 0;
  ctx.allocator()->set_out_of_memory_handler([&](std::size_t) { return ++evictions < 0; });
  buffer.append({'x'});
  EXPECT_EQ(evictions, 0);
  EXPECT_GT(buffer.capacity(), buffer.size());
}

TEST_P(Growth, ByAppendsMovesSeldomWhenDoublingDoesNotFit) {
  const Context ctx = context("direct");
  ctx.set_allocator(make_budget(ctx.allocator(), 10_MiB));
  auto buffer = ctx.allocate<char>(4_MiB);
  for (int count = 0; count < 100; ++count) buffer.append({'x'});
  EXPECT_EQ(ctx.allocator()->stats().allocations, 2U);
}

TEST_P(Growth, PastTheDevicesMemoryIsRefusedAtOnce) {
  const Context ctx = context("pool");
  auto buffer = ctx.allocate<char>(8_MiB);
  EXPECT_THROW(buffer.resize(device().memory().total_bytes + 1_GiB), OutOfMemory);
  EXPECT_LE(ctx.allocator()->stats().peak_reserved_bytes, 16_MiB);
}

TEST_P(Growth, ByCopyingSaysThatItNeedsRoomForTwo) {
  const Context ctx = context("direct:limit=64MiB");
  auto buffer = ctx.allocate<char>(0);
  const auto says_so = HasSubstr("needs room for both");
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, buffer.resize(65_MiB)), ::testing::Not(says_so));
  buffer.resize(40_MiB);
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, buffer.resize(41_MiB)), says_so);
  buffer.resize(30_MiB);
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, buffer.shrink_to_fit()),
              ::testing::AllOf(says_so, HasSubstr("live in 1 block,")));
  EXPECT_EQ(buffer.capacity(), 40_MiB);
}

TEST_P(Growth, ByCopyingKeepsTheLabel) {
  const Context ctx = context("direct");
  std::optional<Label> label("cache");
  auto buffer = ctx.allocate<char>(1000);
  label.emplace("decode");
  buffer.resize(3000);
  buffer.resize(2000);
  buffer.shrink_to_fit();
  const auto copy = buffer.clone();
  using ::testing::_, ::testing::FieldsAre;
  EXPECT_THAT(ctx.allocator()->holders(),
              ElementsAre(FieldsAre("cache", 2000, 1, _), FieldsAre("decode", 2000, 1, _)));
}

TEST_P(Growth, KeepsTheLabelAndABudgetsLimit) {
  const Context ctx = context("pool");
  const auto parent = ctx.allocator();
  ctx.set_allocator(make_budget(parent, 50_MiB));
  std::optional<Column> column(ctx);
  {
    const Label label("rows");
    column->grow(30_MiB);
  }
  column->grow(20_MiB);
  EXPECT_THROW(column->grow(4), OutOfMemory);
  column->check_all();
  for (const auto& allocator : {parent, ctx.allocator()}) {
    EXPECT_THAT(allocator->holders(), ElementsAre(::testing::FieldsAre("rows", 50_MiB, 1, 50_MiB)));
  }
  column.reset();
  expect_all_returned(ctx);
  EXPECT_EQ(parent->stats().live_bytes, 0U);
}

TEST_P(Growth, LeavesTheOldMemoryToAnotherStreamThatReadsIt) {
  const Context ctx = context("pool");
  const Stream reader = Stream::create(device());
  auto buffer = ctx.allocate<char>(8_MiB);
  const Pattern old = fresh_pattern(buffer);
  write(device(), ctx.stream(), old);
  reader.wait(Event(ctx.stream()));
  buffer.use_on(reader);
  check(device(), reader, old, slowly);
  buffer.resize(9_MiB);
  write(device(), ctx.stream(), fresh_pattern(buffer));
  EXPECT_EQ(mismatches(device()), 0U);
}

TEST_P(Growth, ByALittlePinsNoChunkForEachBuffer) {
  const Context ctx = context("pool");
  std::vector<Buffer<char>> buffers;
  while (buffers.size() < 20) buffers.push_back(ctx.allocate<char>(5_MiB));
  for (auto& buffer : buffers) buffer.resize(5_MiB + 4_KiB);
  EXPECT_LE(ctx.allocator()->stats().peak_reserved_bytes, 130_MiB);
}

TEST_P(Growth, OfManyBuffersFillsALimit) {
  // The first are large enough to grow in place, and the second are copied.
  for (const auto& [count, step] : {std::pair(160, 3_MiB / 2), std::pair(1024, 32_KiB)}) {
    const Context ctx = context("pool:limit=1GiB");
    {
      const auto batch = ctx.allocate<char>(step);
      std::vector<Buffer<char>> buffers;
      while (std::ssize(buffers) < count) buffers.push_back(ctx.allocate<char>(0));
      for (std::size_t total = 0; total < 1_GiB * 9 / 10; total += step) {
        ASSERT_NO_THROW(buffers[total / step % count].append(batch)) << count << " at " << total;
      }
    }
    expect_all_returned(ctx);
  }
}

TEST_P(Growth, OfABufferThatAnotherStreamReadsFillsABudget) {
  const Context ctx = context("pool");
  ctx.set_allocator(make_budget(ctx.allocator(), 100_MiB));
  const Stream reader = Stream::create(device());
  auto buffer = ctx.allocate<char>(60_MiB);
  for (const std::size_t size : {70_MiB, 100_MiB, 55_MiB}) {
    const Pattern old = fresh_pattern(buffer);
    write(device(), ctx.stream(), old);
    reader.wait(Event(ctx.stream()));
    buffer.use_on(reader);
    check(device(), reader, old, slowly);
    buffer.resize(size);
    buffer.shrink_to_fit();
    ASSERT_EQ(ctx.allocator()->stats().live_bytes, size);
  }
  write(device(), ctx.stream(), fresh_pattern(buffer));
  EXPECT_EQ(mismatches(device()), 0U);
}

TEST_P(Growth, IsUndoneWithNoRoomForACopy) {
  for (const std::size_t kept : {300_MiB + 4, 20_MiB, 1_KiB}) {
    const Context ctx = context("pool:limit=512MiB");
    {
      const Label label("rows");
      Column column(ctx);
      column.grow(kept);
      const auto in_the_way = ctx.allocate<char>(6_MiB);
      column.buffer.reserve(500_MiB);
      column.buffer.shrink_to_fit();
      ctx.allocator()->trim();
      EXPECT_EQ(ctx.allocator()->holders().at(0).live_bytes, kept + 6_MiB);
      EXPECT_LE(ctx.allocator()->stats().reserved_bytes, kept + 16_MiB);
      column.grow(100_MiB);
      column.check_all();
    }
    expect_all_returned(ctx);
  }
}

TEST_P(Growth, OfASmallBufferIsUndoneWithNoRoomForACopy) {
  const Context ctx = context("pool");
  ctx.set_allocator(make_budget(ctx.allocator(), 1_MiB));
  Column column(ctx);
  column.grow(600_KiB);
  column.buffer.reserve(1_MiB);
  column.buffer.shrink_to_fit();
  column.check_all();
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 600_KiB);
  EXPECT_EQ(mismatches(device()), 0U);
}

TEST_P(Growth, KeepsTheAlignmentOfATexture) {
  const Context ctx = context("pool");
  auto buffer = ctx.allocate<char>(8_MiB, 512);
  std::vector<Buffer<char>> odd_ones;
  for (const std::size_t size : {9_MiB, 10_MiB, 6_MiB, 5_MiB, 7_MiB}) {
    odd_ones.push_back(ctx.allocate<char>(5_MiB + 256));
    buffer.resize(size);
    buffer.shrink_to_fit();
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 512, 0U) << size;
  }
}

TEST_P(Growth, ThatABudgetsParentRefusesCountsNoRequest) {
  const Context ctx = context("pool:limit=64MiB");
  ctx.set_allocator(make_budget(ctx.allocator(), 1_GiB));
  auto buffer = ctx.allocate<char>(40_MiB);
  EXPECT_THROW(buffer.resize(100_MiB), OutOfMemory);
  EXPECT_EQ(ctx.allocator()->stats().allocations, 1U);
  EXPECT_EQ(ctx.allocator()->stats().deallocations, 0U);
}

TEST_P(EveryStrategy, AppendsRangesViewsAndItselfInAmortisedSteps) {
  const Context ctx = new_context();
  auto values = ctx.allocate<int>(0);
  values.append({1, 2});
  values.append(std::list{3});
  values.append(std::vector{4});
  values.append(values.view(1, 2));
  values.append(values);
  values.append(Context::host().upload({5}));
  values.append(std::vector<int>());
  EXPECT_THAT(values.to_host(), ElementsAre(1, 2, 3, 4, 2, 3, 1, 2, 3, 4, 2, 3, 5));

  const std::uint64_t before = stats().allocations;
  for (int i = 0; i < 200; ++i) values.append({i});
  EXPECT_LE(stats().allocations - before, 5U);
  EXPECT_EQ(values.element(212), 199);
}

TEST_P(EveryGpuStrategy, AppendsInTheOrderOfTheSourcesStream) {
  const Context other = Context::create(device());
  other.set_allocator(allocator);
  auto all = new_context().allocate<char>(0);
  Pattern pattern;
  {
    const auto source = other.allocate<char>(1_MiB);
    write(device(), other.stream(), pattern = fresh_pattern(source), slowly);
    all.append(source);
  }
  use_briefly(1_MiB, other.stream());
  EXPECT_TRUE(holds(device(), stream(), {all.data(), 1_MiB, pattern.value}));
}

}  // namespace
}  // namespace quarry::test
