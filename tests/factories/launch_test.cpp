// What the factories ask of CUDA. The values are tested where kernels really run.

#include <cuda_runtime_api.h>

#include "factories/fixture.hpp"
#include "harness/cuda.hpp"
#include "harness/work.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

void make_one_of_each(const Context& ctx, std::size_t count) {
  (void)ctx.fill(count, 2.0F);
  (void)ctx.ascending<int>(count);
  (void)ctx.random(count, 0, 9);
  (void)ctx.normal(count, 0.0, 1.0);
  (void)ctx.sorted_random(count, 0, 9);
}

TEST(FactoryLaunches, AreOneEachAndNoneForNoElements) {
  const Context ctx = Context::create(0);
  make_one_of_each(ctx, 0);
  EXPECT_EQ(sim::calls("cudaLaunchKernel"), 0);
  make_one_of_each(ctx, 1'000'000);
  EXPECT_EQ(sim::calls("cudaLaunchKernel"), 5);
}

TEST(FactoryLaunches, LeaveTheCurrentDeviceAndThePendingErrorAlone) {
  const Context ctx = Context::create(1);
  const CurrentDevice current(0);
  ASSERT_EQ(cudaSetDevice(-1), cudaErrorInvalidDevice);
  make_one_of_each(ctx, 100);
  EXPECT_EQ(ctx.upload({1, 2}).to_host(), (std::vector{1, 2}));
  EXPECT_EQ(current_device(), 0);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST(FactoryLaunches, DoNotWaitForTheStream) {
  const Context ctx = Context::create(0);
  const Busy busy(ctx.stream());
  make_one_of_each(ctx, 100);
  EXPECT_TRUE(busy.still());
}

TEST(FactoryLaunches, AFailureIsThrownAndLeaksNothing) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("direct");
  const sim::FailingCall failing(1, cudaErrorLaunchOutOfResources, "cudaLaunchKernel");
  EXPECT_THROW((void)ctx.fill(100, 1), CudaError);
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST(FactoryLaunches, AReplayedUploadDoesNotReadItsSource) {
  const Context ctx = Context::create(0);
  std::vector<int> source(100, 7);
  Capture capture(ctx.stream());
  make_one_of_each(ctx, 100);
  const auto uploaded = ctx.upload(source);
  EXPECT_THROW((void)uploaded.to_host(), Unsupported);
  const Executable graph = instantiate(capture.end());

  std::ranges::fill(source, -1);
  ok(cudaGraphLaunch(graph.get(), ctx.stream()));
  EXPECT_THAT(uploaded.to_host(), ::testing::Each(7));
}

}  // namespace
}  // namespace quarry::test
