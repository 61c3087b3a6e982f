#include <cuda_runtime_api.h>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

TEST(ShareableMemory, IsOneChunkThatCanBeExportedAndRegistered) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("pool");
  auto buffer = ctx.allocate_shareable<char>(1);
  for (const std::size_t bytes : {4_KiB, 25_MiB, 3_GiB}) {
    buffer.resize(bytes);
    EXPECT_TRUE(sim::is_one_chunk(buffer.data(), bytes));
    EXPECT_TRUE(sim::is_exportable(buffer.data()));
    EXPECT_TRUE(sim::is_fit_for_rdma(buffer.data()));
  }
}

TEST(ShareableMemory, IsFreedWithNoWait) {
  const Context ctx = Context::create(0);
  ctx.set_allocator("direct");
  const Busy busy(ctx.stream());
  std::ignore = ctx.allocate_shareable<char>(1_KiB);
  EXPECT_TRUE(busy.still());
}

TEST(ShareableMemory, NeedsADeviceWithVirtualMemory) {
  const Context ctx = Context::create(sim::device_without_virtual_memory);
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, ctx.allocate_shareable<char>(1)),
              HasSubstr("no shareable memory"));
}

TEST(ShareableMemory, LeaksNothingWhicheverCallFails) {
  for (const cudaError_t error : {cudaErrorMemoryAllocation, cudaErrorUnknown}) {
    for (std::size_t k = 1;; ++k) {
      const Context ctx = Context::create(0);
      ctx.set_allocator("pool:poison");
      const sim::Usage before = sim::usage();
      bool has_failed = true;
      try {
        const sim::FailingCall failing(k, error);
        std::ignore = ctx.allocate_shareable<char>(1_KiB);
        has_failed = !failing.failed().empty();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      }
      ctx.allocator()->trim();
      EXPECT_EQ(ctx.allocator()->stats().reserved_bytes, 0U) << k;
      EXPECT_EQ(sim::usage().chunks, before.chunks) << k;
      EXPECT_EQ(sim::usage().address_ranges, before.address_ranges) << k;
      if (!has_failed) break;
    }
  }
}

TEST(ShareableMemory, IsGivenBackAfterAReset) {
  in_child([] {
    auto buffer = Context::create(0).allocate_shareable<char>(1_KiB);
    ok(cudaSetDevice(0));
    ok(cudaDeviceReset());
    EXPECT_THROW(std::ignore = share(buffer), DeviceLost);
    buffer = {};
    EXPECT_EQ(sim::bytes_in_use(0), 0U);
  });
}

TEST(ShareableMemory, IsOpenToPeersInBothProcesses) {
  in_child([] {
    const Context ctx = Context::create(0);
    const Stream peer = Stream::create(1);
    const auto early = ctx.allocate_shareable<char>(1_KiB);
    const SharedView<char> early_view(ctx, share(early));
    ctx.allocator()->enable_peer_access(1);
    const auto late = ctx.allocate_shareable<char>(1_KiB);
    const SharedView<char> late_view(ctx, share(late));
    for (char* data : {early.data(), early_view.data(), late.data(), late_view.data()}) {
      EXPECT_TRUE(holds(1, peer, {data, 1_KiB, 0}));
    }
  });
}

TEST(ShareableMemory, StaysMappedForAPeersWorkWhenItsViewIsClosed) {
  in_child([] {
    const Context ctx = Context::create(0);
    const Stream peer = Stream::create(1);
    ctx.allocator()->enable_peer_access(1);
    const auto buffer = ctx.allocate_shareable<char>(1_KiB);
    {
      const SharedView<char> shared(ctx, share(buffer));
      write(1, peer, {shared.data(), 1_KiB, 7}, slowly);
    }
    EXPECT_TRUE(holds(0, ctx.stream(), {buffer.data(), 1_KiB, 7}));
  });
}

TEST(ShareableMemory, IsMappedReadOnlyForAReadOnlyHandle) {
  in_child([] {
    const Context ctx = Context::create(0);
    const auto buffer = ctx.allocate_shareable<char>(1_KiB);
    const SharedView<const char> shared(ctx, share(buffer, Permission::read_only));
    const sim::ExpectedViolations violations;
    // NOLINTNEXTLINE(*-const-cast): the mistake under test.
    std::ignore = sim::launch_write(ctx.stream(), const_cast<char*>(shared.data()), 1_KiB, 1);
    EXPECT_THAT(violations.seen(), ::testing::ElementsAre(HasSubstr("has no access")));
  });
}

}  // namespace
}  // namespace quarry::test
