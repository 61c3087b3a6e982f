// Copies and factories on memory that both the host and the GPU can reach.

#include <cuda_runtime_api.h>

#include "buffers/staging_scope.hpp"
#include "factories/fixture.hpp"
#include "harness/cuda.hpp"
#include "harness/work.hpp"

namespace quarry::test {
namespace {

using ::testing::Each;

constexpr std::size_t count = 25'000;

void expect_copies_in_stream_order(const Context& ctx, View<int> memory) {
  const StagingScope staging(stage_everything);
  std::vector<int> host(count, 1);
  write(0, ctx.stream(), {memory.data(), count * sizeof(int), 2}, slowly);
  quarry::copy(memory, host);
  EXPECT_EQ(memory[count - 1], 1);

  write(0, ctx.stream(), {memory.data(), count * sizeof(int), 3}, slowly);
  quarry::copy(host, memory);
  EXPECT_THAT(host, Each(3));

  ctx.fill(memory, 4);
  const auto buffer = ctx.allocate<int>(count);
  quarry::copy(buffer, memory, ctx.stream());
  EXPECT_THAT(buffer.to_host(), Each(4));
}

TEST(HostVisibleMemory, PinnedMemoryIsCopiedInStreamOrder) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  void* memory = nullptr;
  ok(cudaMallocHost(&memory, count * sizeof(int)));
  const Owner<void*, cudaFreeHost> owner(memory);
  expect_copies_in_stream_order(ctx, ctx.view(static_cast<int*>(memory), count));
}

TEST(HostVisibleMemory, ManagedMemoryIsCopiedInStreamOrderAndPrefetched) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  void* memory = nullptr;
  ok(cudaMallocManaged(&memory, count * sizeof(int)));
  const RawMemory owner(memory);
  const View<int> view = ctx.view(static_cast<int*>(memory), count);
  expect_copies_in_stream_order(ctx, view);

  for (const Device device : {Device::host(), Device(0)}) {
    prefetch(view, device);
    ctx.synchronize();
    int location = cudaInvalidDeviceId;
    ok(cudaMemRangeGetAttribute(&location, sizeof location,
                                cudaMemRangeAttributeLastPrefetchLocation, memory,
                                count * sizeof(int)));
    EXPECT_EQ(location, device.is_host() ? cudaCpuDeviceId : 0);
  }
}

}  // namespace
}  // namespace quarry::test
