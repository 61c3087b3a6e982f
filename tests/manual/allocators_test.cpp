// The examples of the README, and of the manual's pages on allocators, streams, sharing and
// debugging.

#include <cuda_runtime_api.h>

#include <cstring>
#include <sstream>
#include <vector>

#include <quarry/quarry.hpp>

#include "harness/cuda.hpp"
#include "harness/each_device.hpp"
#include "harness/errors.hpp"
#include "harness/eventually.hpp"

namespace quarry::test {
namespace {

using ::testing::Each;

class AllocatorsManual : public OnEachDevice {};
QUARRY_RUN_ON_EACH_DEVICE(AllocatorsManual);

TEST(Readme, MakesBuffersAndSwaps) {
  QUARRY_NEEDS_GPUS(1);
  const quarry::Context ctx = quarry::Context::create(0);  // GPU 0, on a stream of its own
  auto noise = ctx.random<float>(1'000'000, -1.0F, 1.0F, /*seed*/ 42);
  ctx.set_allocator("async");  // noise still goes back to the pool that made it
  auto index = ctx.ascending<int>(1000);
  std::vector<float> values = noise.to_host();
  EXPECT_EQ(values.size(), noise.size());
  EXPECT_EQ(index.to_host().back(), 999);
}

TEST_P(AllocatorsManual, SwapsWithBuffersAlive) {
  Context ctx = Context::create(device());
  auto before = ctx.fill(1000, 1.0F);
  ctx.set_allocator("direct:limit=64MiB");
  auto after = ctx.fill(1000, 2.0F);

  EXPECT_THAT(before.to_host(), Each(1.0F));
  EXPECT_THAT(after.to_host(), Each(2.0F));
  EXPECT_EQ(ctx.allocator()->stats().allocations, 1U);
}

TEST_P(AllocatorsManual, UsesAnAllocatorOnItsOwn) {
  Context ctx = Context::create(device());
  std::shared_ptr<quarry::Allocator> pool = quarry::make_allocator(ctx.device(), "pool");
  ctx.set_allocator(pool);
  void* memory = pool->allocate(4096, ctx.stream());
  pool->deallocate(memory, 4096, ctx.stream());
  pool->trim();
  quarry::Stats stats = pool->stats();

  EXPECT_EQ(stats.peak_live_bytes, 4096U);
  EXPECT_EQ(stats.reserved_bytes, 0U);
}

TEST_P(AllocatorsManual, GivesAQueryABudget) {
  const Context ctx = Context::create(device());
  const quarry::Context query = quarry::Context::create(ctx.device());
  query.set_allocator(quarry::make_budget(ctx.allocator(), /*limit*/ 1 << 20));
  auto rows = query.allocate<char>(600'000);  // a second one would throw OutOfMemory
  std::size_t used = query.allocator()->stats().peak_live_bytes;

  EXPECT_EQ(used, rows.size());
  EXPECT_THROW(std::ignore = query.allocate<char>(600'000), OutOfMemory);
}

TEST_P(AllocatorsManual, ListsWhoHoldsTheMemory) {
  const Context ctx = Context::create(device());
  ctx.set_allocator("pool");
  const Label label("cache");
  const auto kept = ctx.allocate<char>(100);
  std::ignore = ctx.allocate<char>(50);
  std::ostringstream out;
  for (const quarry::Holder& holder : ctx.allocator()->holders()) {
    out << holder.label << ": " << holder.live_bytes << ", at the peak " << holder.bytes_at_peak
        << '\n';
  }
  EXPECT_EQ(out.str(), "cache: 100, at the peak 150\n");
}

void open_a_handle(const Context& ctx) {
  auto weights = ctx.allocate_shareable<float>(1000);
  ctx.fill(weights, 1.0F);
  const quarry::SharedHandle handle = quarry::share(weights);

  const quarry::SharedView<float> shared(ctx, handle);
  std::vector<float> values = shared.view().to_host();
  EXPECT_EQ(values, std::vector(1000, 1.0F));

  const quarry::SharedHandle part =
      quarry::share(weights.view(200, 100), quarry::Permission::read_only);
  const quarry::SharedView<const float> constants(ctx, part);
  EXPECT_EQ(constants.view().to_host(), std::vector(100, 1.0F));
}

TEST(SharingManual, OpensAHandle) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  ctx.set_allocator("pool");
  open_a_handle(ctx);
  EXPECT_TRUE(eventually([&] {
    ctx.allocator()->trim();
    return ctx.allocator()->stats().reserved_bytes == 0;
  }));
}

TEST_P(AllocatorsManual, DropsACacheWhenMemoryRunsOut) {
  Context ctx = Context::create(device());
  ctx.set_allocator("pool:limit=64MiB");
  auto cache = ctx.allocate<char>(40 << 20);
  ctx.allocator()->set_out_of_memory_handler([&](std::size_t /*bytes*/) {
    if (cache.empty()) return false;
    cache = {};
    return true;  // try again
  });
  auto needed = ctx.allocate<char>(40 << 20);

  EXPECT_TRUE(cache.empty());
  EXPECT_FALSE(needed.empty());
}

/// Hands out zeroed memory from another allocator.
class Zeroed final : public quarry::Allocator {
 public:
  explicit Zeroed(quarry::Device device)
      : Allocator(device), upstream_(quarry::make_allocator(device, "pool")) {}

 private:
  void* do_allocate(std::size_t bytes, quarry::StreamRef stream) override {
    void* memory = upstream_->allocate(bytes, stream);
    if (device().is_host()) return std::memset(memory, 0, bytes);
    const cudaError_t status = cudaMemsetAsync(memory, 0, bytes, stream);
    if (status != cudaSuccess) upstream_->deallocate(memory, bytes, stream);
    quarry::check_cuda(status, "cudaMemsetAsync");
    return memory;
  }

  void do_deallocate(void* memory, std::size_t bytes, quarry::StreamRef stream) noexcept override {
    upstream_->deallocate(memory, bytes, stream);
  }

  void do_trim() override { upstream_->trim(); }
  void do_enable_peer_access(quarry::Device peer) override { upstream_->enable_peer_access(peer); }

  std::shared_ptr<quarry::Allocator> upstream_;
};

TEST(AllocatorsManualOnce, RegistersAStrategyOfTheUsers) {
  Context ctx = Context::create(gpu_count() > 0 ? Device(0) : Device::host());
  quarry::register_strategy(
      {.name = "zeroed", .make = [](quarry::Device device, const quarry::Spec&) {
         return std::make_shared<Zeroed>(device);
       }});
  ctx.set_allocator("zeroed:limit=1GiB");

  std::ignore = ctx.fill(1000, 7);
  EXPECT_THAT(ctx.allocate<int>(1000).to_host(), Each(0));

  ctx.allocator()->set_limit(std::nullopt);
  int shortages = 0;
  ctx.allocator()->set_out_of_memory_handler(
      [&](std::size_t /*bytes*/) { return ++shortages < 0; });
  EXPECT_THROW(std::ignore = ctx.allocate<char>(std::size_t{1} << 46U), OutOfMemory);
  EXPECT_EQ(shortages, 1);
}

TEST_P(AllocatorsManual, UsesABufferOnASecondStream) {
  const Context ctx = Context::create(device());
  const quarry::Context reader = quarry::Context::create(ctx.device());
  auto result = reader.allocate<int>(1000);
  {
    auto data = ctx.ascending<int>(1000);
    reader.stream().wait(quarry::Event(ctx.stream()));
    data.use_on(reader.stream());
    quarry::copy(result, data, reader.stream());
  }  // its memory is not reused until the copy is done

  reader.synchronize();
  EXPECT_EQ(result.to_host().back(), 999);
}

TEST(AllocatorsManualOnce, CapturesAGraph) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  auto output = ctx.allocate<float>(1000);
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(ctx.stream(), cudaStreamCaptureModeGlobal);
  {
    auto temporary = ctx.fill(1000, 2.0F);
    quarry::copy(output, temporary, ctx.stream());
  }
  cudaStreamEndCapture(ctx.stream(), &graph);

  const Graph owner(graph);
  ok(cudaGraphLaunch(instantiate(owner).get(), ctx.stream()));
  EXPECT_THAT(output.to_host(), Each(2.0F));
}

TEST(AllocatorsManualOnce, SharesTemporariesAmongGraphs) {
  QUARRY_NEEDS_GPUS(1);
  const Context ctx = Context::create(0);
  ctx.set_allocator(make_budget(ctx.allocator(), 17'000'000));
  const quarry::GraphPool pool(ctx.allocator());
  auto output = ctx.allocate<float>(1000);  // it must last, so it is not in the pool
  std::vector<cudaGraph_t> graphs;
  for (const std::size_t batch : {4'000'000, 2'000'000, 1'000'000}) {
    cudaStreamBeginCapture(ctx.stream(), cudaStreamCaptureModeGlobal);
    pool.add_capture(ctx.stream());
    {
      auto temporary = ctx.fill(batch, 2.0F);  // all three use the same memory
      quarry::copy(output, temporary.view(0, 1000), ctx.stream());
    }
    cudaStreamEndCapture(ctx.stream(), &graphs.emplace_back());
  }

  for (cudaGraph_t graph : graphs) {
    const Graph owner(graph);
    output.fill(0.0F);
    ok(cudaGraphLaunch(instantiate(owner).get(), ctx.stream()));
    EXPECT_THAT(output.to_host(), Each(2.0F));
  }
}

TEST_P(AllocatorsManual, ReportsAMisuseByItsLabel) {
  Context ctx = Context::create(device());
  ctx.set_allocator("pool:check");
  const auto found = std::make_shared<std::vector<quarry::Misuse>>();
  ctx.allocator()->set_misuse_handler(
      [found](const quarry::Misuse& bug) { found->push_back(bug); });
  const quarry::Label model("model");
  const quarry::Label layer("attention");
  auto weights = ctx.allocate<float>(1000);  // "model/attention"

  ctx.allocator()->deallocate(weights.release(), 1, ctx.stream());
  ASSERT_EQ(found->size(), 1U);
  EXPECT_THAT(found->front().message, HasSubstr("model/attention"));
}

}  // namespace
}  // namespace quarry::test
