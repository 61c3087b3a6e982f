#include <cuda_runtime_api.h>

#include <span>

#include "factories/fixture.hpp"
#include "harness/cuda.hpp"
#include "harness/work.hpp"

namespace quarry::test {
namespace {

using ::testing::Each;

class FactoriesOnGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    QUARRY_NEEDS_GPUS(1);
    ctx = Context::create(0);
  }

  static std::vector<Buffer<float>> one_of_each(const Context& context) {
    std::vector<Buffer<float>> buffers;
    buffers.push_back(context.fill(1'000, 2.0F));
    buffers.push_back(context.ascending<float>(1'000));
    buffers.push_back(context.random(1'000, 0.0F, 1.0F, 1));
    buffers.push_back(context.normal(1'000, 0.0F, 1.0F, 1));
    buffers.push_back(context.sorted_random(1'000, 0.0F, 1.0F, 1));
    return buffers;
  }

  Context ctx = Context::host();
};

TEST_F(FactoriesOnGpu, DoNotWaitForTheStream) {
  (void)one_of_each(ctx);  // CUDA may wait when it first loads a kernel.
  const Busy busy(ctx.stream());
  const auto buffers = one_of_each(ctx);
  EXPECT_TRUE(busy.still());
}

TEST_F(FactoriesOnGpu, LeaveTheCallersErrorPending) {
  ASSERT_EQ(cudaSetDevice(-1), cudaErrorInvalidDevice);
  EXPECT_THAT(one_of_each(ctx)[0].to_host(), Each(2.0F));
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
}

TEST_F(FactoriesOnGpu, APinnedSourceIsFreeToChangeOnReturn) {
  void* memory = nullptr;
  ok(cudaMallocHost(&memory, 1'000 * sizeof(int)));
  const Owner<void*, cudaFreeHost> owner(memory);
  const std::span source(static_cast<int*>(memory), 1'000);
  std::ranges::fill(source, 1);

  const auto scratch = ctx.allocate<int>(1);
  write(0, ctx.stream(), {scratch.data(), sizeof(int), 0}, slowly);
  const auto buffer = ctx.upload(source);
  std::ranges::fill(source, 2);
  EXPECT_THAT(buffer.to_host(), Each(1));
}

TEST_F(FactoriesOnGpu, AGraphReplaysThemWithoutTheirSources) {
  std::vector<int> source(1'000, 7);
  Capture capture(ctx.stream());
  const auto made = one_of_each(ctx);
  const auto uploaded = ctx.upload(source);
  const auto generated = ctx.generate_on_host<int>(1'000, [](std::size_t) { return 8; });
  EXPECT_THROW((void)uploaded.to_host(), Unsupported);
  const Executable graph = instantiate(capture.end());
  std::ranges::fill(source, -1);

  const auto expected = one_of_each(ctx);
  for (int replay = 0; replay < 2; ++replay) {
    ok(cudaMemsetAsync(uploaded.data(), 0, uploaded.size_bytes(), ctx.stream()));
    ok(cudaGraphLaunch(graph.get(), ctx.stream()));
    EXPECT_THAT(uploaded.to_host(), Each(7));
    EXPECT_THAT(generated.to_host(), Each(8));
    for (std::size_t i = 0; i < made.size(); ++i) {
      EXPECT_EQ(made[i].to_host(), expected[i].to_host());
    }
  }
}

}  // namespace
}  // namespace quarry::test
