// No factory kernel runs here, so these tests serve the simulated runtime too.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <deque>
#include <forward_list>
#include <list>
#include <random>
#include <ranges>
#include <span>
#include <thread>

#include "buffers/staging_scope.hpp"
#include "factories/fixture.hpp"
#include "harness/counting.hpp"
#include "harness/cuda.hpp"
#include "harness/sizes.hpp"
#include "harness/work.hpp"

namespace quarry::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

/// The indices in a dense array of `whole` of the box of `extent` at `offset`.
std::vector<std::size_t> indices_of(Extent<3> whole, Extent<3> offset, Extent<3> extent) {
  std::vector<std::size_t> indices;
  for (std::size_t z = offset[2]; z < offset[2] + extent[2]; ++z) {
    for (std::size_t y = offset[1]; y < offset[1] + extent[1]; ++y) {
      for (std::size_t x = offset[0]; x < offset[0] + extent[0]; ++x) {
        indices.push_back((z * whole[1] + y) * whole[0] + x);
      }
    }
  }
  return indices;
}

/// A box and two places for it.
struct Boxes {
  Boxes(Extent<3> whole, std::mt19937& random) {
    for (std::size_t i = 0; i < 3; ++i) {
      extent[i] = random() % 3 == 0 ? whole[i] : 1 + random() % whole[i];
      to[i] = random() % (whole[i] - extent[i] + 1);
      from[i] = random() % (whole[i] - extent[i] + 1);
    }
    written = indices_of(whole, to, extent);
    read = indices_of(whole, from, extent);
  }

  Extent<3> extent, to, from;
  std::vector<std::size_t> written, read;
};

class Copies : public WithContext {
 protected:
  /// Takes boxes from the host to a buffer, to a second buffer, and back.
  void expect_boxes_to_arrive(Extent<3> whole, int rounds) {
    const Layout<int, 3> dense(whole);
    const std::vector<int> source = counting(dense.size(), 1);
    const auto first = ctx().allocate<int>(whole);
    const auto second = ctx().allocate(dense);
    std::mt19937 random(1);
    for (int round = 0; round < rounds; ++round) {
      const Boxes box(whole, random);
      std::vector<int> result(source.size());
      quarry::copy(second, result);
      quarry::copy(first.view(box.from, box.extent),
                   View(source.data(), dense).subview(box.from, box.extent));
      quarry::copy(second.view(box.to, box.extent), first.view(box.from, box.extent));
      quarry::copy(View(result.data(), dense).subview(box.to, box.extent),
                   second.view(box.to, box.extent));

      std::vector<int> expected(source.size());
      for (std::size_t i = 0; i < box.read.size(); ++i)
        expected[box.written[i]] = source[box.read[i]];
      ASSERT_TRUE(same_bits(result, expected)) << "round " << round;
      ASSERT_TRUE(same_bits(second.to_host(), expected)) << "round " << round;
    }
  }

  void expect_batch_to_arrive() {
    std::vector<std::vector<int>> arrays;
    arrays.reserve(90);
    for (int i = 0; i < 90; ++i) arrays.push_back(counting(301, 1'000 * i));
    const auto batch = ctx().allocate_batch<int>(90, 301);
    quarry::copy(batch, arrays);
    EXPECT_EQ(batch.to_host(), arrays);

    const auto twin = batch.host_twin();
    quarry::copy(twin, batch);
    EXPECT_EQ(twin[89][300], 89'300);
    twin[1][0] = arrays[1][0] = -1;
    quarry::copy(batch, twin);
    EXPECT_EQ(batch.to_host(), arrays);
  }
};

TEST_P(Copies, GoInEveryDirectionWholeOrInPart) {
  const auto a = ctx().upload({0, 0, 0, 0});
  const auto b = ctx().upload({9, 9, 9});
  std::array<int, 3> host{};
  quarry::copy(a.view(1, 2), std::array{1, 2});
  quarry::copy(b.view(0, 2), a.view(1, 2));
  quarry::copy(host, b);
  EXPECT_THAT(a.to_host(), ElementsAre(0, 1, 2, 0));
  EXPECT_THAT(host, ElementsAre(1, 2, 9));
  quarry::copy(std::span(host).first(2), std::list{5, 6});
  EXPECT_THAT(host, ElementsAre(5, 6, 9));
}

TEST_P(Copies, HostRangesNeedNotBeContiguous) {
  const auto buffer = ctx().allocate<int>(3);
  std::forward_list<int> list(3);
  quarry::copy(buffer, std::deque{1, 2, 3} | std::views::reverse);
  quarry::copy(list, buffer);
  EXPECT_THAT(list, ElementsAre(3, 2, 1));

  std::vector<bool> bits(2);
  quarry::copy(bits, ctx().upload({false, true}));
  EXPECT_THAT(bits, ElementsAre(false, true));
}

TEST_P(Copies, AMismatchIsNamedAndNothingIsWritten) {
  const auto image = ctx().allocate<int>(Extent{3, 2});
  quarry::copy(image, counting(6));
  const auto turned = ctx().allocate<int>(Extent{2, 3});
  std::vector<std::vector<int>> ragged{{7, 7, 7}, {7, 7}};
  std::list<int> list(5, 7);

  EXPECT_THAT([&] { quarry::copy(image, counting(7)); },
              refused_for("6 elements and the source has 7"));
  EXPECT_THAT([&] { quarry::copy(image, turned); }, refused_for("3 x 2 and the source is 2 x 3"));
  EXPECT_THAT([&] { quarry::copy(image, std::views::iota(7)); }, refused_for("longer"));
  EXPECT_THAT([&] { quarry::copy(image, list); }, refused_for("source has 5"));
  EXPECT_THAT([&] { quarry::copy(list, image); }, refused_for("target has 5"));
  EXPECT_THAT([&] { quarry::copy(ragged, image); }, refused_for("target has 2 elements in a row"));
  EXPECT_THAT([&] { quarry::copy(image, std::span(ragged).first(1)); }, refused_for("2 rows"));
  EXPECT_EQ(image.to_host(), counting(6));
  EXPECT_THAT(list, Each(7));
  EXPECT_THAT(ragged, Each(Each(7)));
}

TEST_P(Copies, OfNothingDoNothing) {
  std::vector<int> none;
  quarry::copy(Buffer<int>(), none);
  quarry::copy(none, ctx().allocate<int>(Extent{0, 3}), ctx().stream());
  EXPECT_THAT(ctx().allocate_batch<int>(2, 0).to_host(), ElementsAre(none, none));
}

TEST_P(Copies, WithinOneBufferAreRefusedExactlyWhenTheBoxesOverlap) {
  const Extent whole{4, 4, 3};
  const auto volume = ctx().allocate(Layout<int, 3>(whole));
  std::mt19937 random(2);
  for (int round = 0; round < 600; ++round) {
    const Boxes box(whole, random);
    const auto copy = [&] {
      quarry::copy(volume.view(box.to, box.extent), volume.view(box.from, box.extent));
    };
    if (std::ranges::find_first_of(box.read, box.written) != box.read.end()) {
      EXPECT_THAT(copy, refused_for("overlap"));
    } else {
      EXPECT_NO_THROW(copy());
    }
  }
}

TEST_P(Copies, OfBoxesTouchNothingElse) { expect_boxes_to_arrive({9, 5, 4}, 40); }

TEST_P(Copies, OfBoxesArriveWhenStaged) {
  const StagingScope staging(stage_everything);
  expect_boxes_to_arrive({9'000, 3, 2}, 8);  // A row is larger than a slot.
  expect_boxes_to_arrive({900, 11, 3}, 8);   // A slice is.
  expect_boxes_to_arrive({200, 3, 30}, 8);
}

TEST_P(Copies, OfABatchTakeAllItsArraysEitherWay) {
  expect_batch_to_arrive();
  const StagingScope staging(stage_everything);
  expect_batch_to_arrive();
}

TEST_P(Copies, OfManyMegabytesArriveFromSeveralThreadsAtOnce) {
  const auto round_trip = [&](int first) {
    const auto values = counting(3_MiB + 5, first);
    EXPECT_TRUE(Context::create(device()).upload(values).to_host() == values);
  };
  const StagingScope staging({});
  round_trip(0);
  const std::jthread other(round_trip, 1);
  round_trip(2);
}

TEST_P(Copies, ComeAfterTheWorkOnBothEndsStreams) {
  const Context other = Context::create(device());
  const auto source = other.allocate<std::uint32_t>(100);
  const auto target = ctx().allocate<std::uint32_t>(100);
  write(device(), other.stream(), {source.data(), source.size_bytes(), 1}, 2 * slowly);
  write(device(), ctx().stream(), {target.data(), target.size_bytes(), 2}, slowly);
  quarry::copy(target, source);
  EXPECT_TRUE(holds(device(), other.stream(), {target.data(), target.size_bytes(), 1}));
}

QUARRY_RUN_ON_EACH_DEVICE(Copies);

TEST(CopiesOnGpu, OnAStreamDoNotWaitAndLeaveAPageableSourceFree) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  const auto a = ctx.allocate<int>(100);
  const auto b = ctx.allocate<int>(100);
  const RawStream bare = raw_stream();
  std::vector<int> host(100, 1);
  quarry::copy(a, host, bare.get());
  std::ranges::fill(host, 2);
  {
    const Busy busy(bare.get());
    quarry::copy(b, a, bare.get());
    EXPECT_TRUE(busy.still());
  }
  quarry::copy(host, b, bare.get());
  EXPECT_THAT(host, Each(1));
}

TEST(CopiesOnGpu, AreCapturedOrRefusedWithTheCaptureIntact) {
  QUARRY_NEEDS_GPUS(1);
  const StagingScope staging(stage_everything);
  const Context ctx = Context::create(0);
  const auto image = ctx.allocate<int>(Extent{2, 2});
  std::vector<std::vector<int>> rows{{1, 2}, {3, 4}};
  std::vector<int> result(4);

  Capture capture(ctx.stream());
  quarry::copy(image, rows, ctx.stream());
  const auto clone = image.clone();
  quarry::copy(result, clone, ctx.stream());
  EXPECT_THROW(quarry::copy(image, result), Unsupported);
  EXPECT_THROW(quarry::copy(rows, image, ctx.stream()), Unsupported);
  const Executable graph = instantiate(capture.end());

  rows.clear();
  ok(cudaGraphLaunch(graph.get(), ctx.stream()));
  ctx.synchronize();
  EXPECT_THAT(result, ElementsAre(1, 2, 3, 4));
}

TEST(CopiesOnGpu, LeaveAnotherStreamsCaptureIntact) {
  QUARRY_NEEDS_GPUS(1);
  const StagingScope staging(stage_everything);
  const auto buffer = Context::create(0).allocate<int>(50'000);
  const RawStream other = raw_stream();
  const Capture capture(other.get());
  quarry::copy(buffer, counting(50'000));
  EXPECT_TRUE(buffer.to_host() == counting(50'000));
  EXPECT_TRUE(capture.valid());
}

TEST(CopiesOnGpu, CrossBetweenGpusWithoutPeerAccess) {
  QUARRY_NEEDS_GPUS(2);
  const auto source = Context::create(0).upload(counting(12));
  const auto flat = Context::create(1).allocate<int>(12);
  const auto image = Context::create(0).allocate<int>(Extent{3, 4});
  quarry::copy(flat, source);
  quarry::copy(image, flat);
  EXPECT_EQ(image.to_host(), counting(12));
  EXPECT_EQ(current_device(), 0);
}

TEST(CopiesOnGpu, ReachPooledMemoryFromAStreamOfAnotherGpu) {
  QUARRY_NEEDS_GPUS(2);
  const Context here = Context::create(0);
  here.set_allocator("pinned");
  const auto pinned = here.allocate<int>(12);
  const auto there = Context::create(1).upload(counting(12));
  quarry::copy(pinned, there);
  EXPECT_EQ(pinned.to_host(), counting(12));
  quarry::copy(there, std::vector(12, 7), here.stream());
  here.synchronize();
  EXPECT_EQ(there.to_host(), std::vector(12, 7));
}

TEST_P(Copies, MatchOneDimensionWithRowsAndTakeAReferenceToAStream) {
  const Context ctx = Context::create(device());
  const auto flat = ctx.allocate<int>(6);
  quarry::copy(flat, std::vector<std::vector<int>>{{0, 1, 2}, {3, 4, 5}}, StreamRef(ctx.stream()));
  std::vector<std::vector<int>> rows(3, std::vector<int>(2));
  quarry::copy(rows, flat);
  EXPECT_EQ(rows, (std::vector<std::vector<int>>{{0, 1}, {2, 3}, {4, 5}}));
  rows.pop_back();
  EXPECT_THAT([&] { quarry::copy(rows, flat); }, refused_for("sizes differ"));

  std::list<int> list(2);
  quarry::copy(list, rows.back());
  EXPECT_EQ(list, (std::list{2, 3}));
}

TEST(CopiesOnGpu, RefuseMemoryOrAStreamThatIsInTheWrongPlace) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  const auto buffer = ctx.allocate<int>(3);
  std::vector<int> host(3);
  EXPECT_THAT([&] { quarry::copy(host, buffer, Context::host().stream()); },
              refused_for("host device"));
  EXPECT_THAT([&] { Context::host().fill(buffer, 1); }, refused_for("memory is of device 0"));
  EXPECT_THAT([&] { ctx.fill(View(host.data(), 3), 1); }, refused_for("Context::view"));
}

}  // namespace
}  // namespace quarry::test
