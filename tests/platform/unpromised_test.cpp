// What CUDA does not promise, and what a driver may lack. Only the simulator can withhold these.

#include <quarry/raw.hpp>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/host_heap.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

TEST(AFreeThatDoesNotWait, IsNotTakenForAWaitForTheDevice) {
  in_child([] {
    sim::let_frees_return_early();
    const Context ctx = Context::create(0);
    const RawStream user = raw_stream();
    for (int round = 0; round < 2; ++round) {
      void* block = allocate_raw(ctx, 8_MiB);
      write(0, user.get(), fresh_pattern(block, 8_MiB));
      free_raw(block);
      ctx.allocator()->trim();
    }
    EXPECT_EQ(ctx.allocator()->stats().reserved_bytes, 0U);
  });
}

TEST(AFenceRecordedDuringABriefCapture, IsNotTakenForAFence) {
  const auto pool = make_allocator(0, "pool:limit=64MiB");
  const Stream first = Stream::create(0);
  const Stream second = Stream::create(0);
  const Pattern old = fresh_pattern(pool->allocate(48_MiB, first), 48_MiB);
  write(0, first, old);
  pool->deallocate(old.pointer, old.bytes, first);

  const sim::ExpectedViolations violations;
  std::optional<Capture> capture;
  sim::around_next_call("cuEventRecord", [&] { capture.emplace(first); }, [&] { capture.reset(); });
  const Pattern next = fresh_pattern(pool->allocate(48_MiB, second), 48_MiB);
  write(0, second, next);
  EXPECT_TRUE(holds(0, second, next));
  pool->deallocate(next.pointer, next.bytes, second);
  // The one query that found it out.
  EXPECT_THAT(violations.seen(), ::testing::ElementsAre(HasSubstr("recorded in a capture")));
}

TEST_P(EveryGpuStrategy, LetsAPageableSourceChangeOnReturnHoweverLateCudaReadsIt) {
  const Context ctx = new_context();
  for (const std::size_t count : {10UL, 100'000UL, 2'000'000UL}) {
    for (const bool is_busy : {false, true}) {
      std::vector<int> values(count, 1);
      const auto copied = ctx.allocate<int>(count);
      if (is_busy) ok(sim::launch(stream()));
      const auto uploaded = ctx.upload(values);
      copy(copied, values, stream());
      const auto generated = ctx.generate_on_host<int>(count, [](std::size_t) { return 1; });
      values.assign(count, 2);
      for (const auto* each : {&copied, &uploaded, &generated}) {
        EXPECT_TRUE(holds(0, stream(), {each->data(), each->size_bytes(), 1}));
      }
    }
  }
}

TEST_P(EveryGpuStrategy, LeavesTheDeviceAsFreeAsItWasAfterAFailedRequest) {
  if (subject().host_visible) GTEST_SKIP() << "this strategy holds nothing of the device";
  sim::leave_free(0, 1_GiB);
  EXPECT_THROW(take(2_GiB), OutOfMemory);
  EXPECT_EQ(Device(0).memory().free_bytes, 1_GiB);
}

TEST(Async, TrimsWithoutAskingForMemory) {
  const auto async = make_allocator(0, "async");
  const Stream shared = Stream::create(0);
  const RawStream bare = raw_stream();
  for (const StreamRef on :
       {StreamRef(shared), StreamRef(bare.get()), StreamRef(cudaStreamLegacy)}) {
    async->deallocate(async->allocate(40_MiB, on), 40_MiB, on);
  }
  const std::size_t requests = sim::calls("cuMemAllocFromPoolAsync");
  async->trim();
  EXPECT_EQ(async->stats().reserved_bytes, 0U);
  EXPECT_EQ(sim::calls("cuMemAllocFromPoolAsync"), requests);
}

TEST(Pool, AsksForMemoryThatRdmaCanUse) {
  const auto buffer = Context::create(0).allocate<char>(1_KiB);
  EXPECT_TRUE(sim::is_fit_for_rdma(buffer.data()));
}

TEST(Pool, WorksOnWsl2WhereMemoryForRdmaCannotBeOpened) {
  in_child([] {
    sim::become_wsl2();
    const Context ctx = Context::create(0);
    ctx.set_allocator("pool:initial=64MiB");
    for (const auto& buffer : {ctx.allocate<char>(100_MiB), ctx.allocate_shareable<char>(1_KiB)}) {
      const Pattern pattern = fresh_pattern(buffer);
      write(0, ctx.stream(), pattern);
      EXPECT_TRUE(holds(0, ctx.stream(), pattern));
    }
  });
}

TEST(ADriverThatLacksAnOptionalCall, LosesOnlyThatFeature) {
  in_child([] {
    for (const char* name : {"cuMemCreate", "cuEventElapsedTime"})
      sim::remove_driver_function(name);
    const Context ctx = Context::create(0);
    EXPECT_EQ(ctx.allocator()->spec(), "async");
    EXPECT_EQ(ctx.upload({7}).element(0), 7);
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, ctx.set_allocator("pool")),
                HasSubstr("virtual memory"));
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, Timer(ctx.stream()).elapsed()),
                HasSubstr("driver has no cuEventElapsedTime"));
  });
}

TEST(ARawPair, QueuesNothingOnTheDeviceAtAnySize) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("pool");
  for (const std::size_t bytes : {4_MiB, 1_KiB, 2_MiB, 1_GiB}) {
    for (int pair = 0; pair < 3; ++pair) free_raw(allocate_raw(ctx, bytes));
    const std::size_t before = sim::calls("cuEventRecord") + sim::calls("cuStreamSynchronize");
    free_raw(allocate_raw(ctx, bytes));
    EXPECT_EQ(sim::calls("cuEventRecord") + sim::calls("cuStreamSynchronize"), before) << bytes;
  }
}

TEST(HeldBackRawFrees, WaitOnceForManyAndAreNotReusedBeforeThat) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("pool");
  const std::array users{raw_stream(), raw_stream()};
  free_raw(allocate_raw(ctx, 1));
  const std::size_t waits = sim::calls("cuMemFree");
  for (int turn = 0; turn < 2000; ++turn) {
    const Pattern block = fresh_pattern(allocate_raw(ctx, 4_KiB), 4_KiB);
    write(0, users.at(turn % 2).get(), block);
    check(0, users.at(turn % 2).get(), block);
    detail::free_raw_later(block.pointer);
  }
  EXPECT_EQ(sim::calls("cuMemFree") - waits, 3U);
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
  ctx.allocator()->trim();
  EXPECT_EQ(ctx.allocator()->stats().reserved_bytes, 0U);
  EXPECT_EQ(mismatches(0), 0U);
}

}  // namespace
}  // namespace quarry::test
