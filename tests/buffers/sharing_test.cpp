#include <cuda_runtime_api.h>
#include <unistd.h>

#include <csignal>
#include <optional>
#include <thread>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/eventually.hpp"
#include "harness/other_process.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

bool is_returned(const Context& context) {
  return eventually([&] {
    context.allocator()->trim();
    return context.allocator()->stats().reserved_bytes == 0;
  });
}

class Sharing : public ::testing::Test {
 protected:
  void SetUp() override { QUARRY_NEEDS_GPUS(1); }

  // A thread of the library's learns that a block was closed. Its pool must end in this test.
  void TearDown() override {
    for (const std::weak_ptr<Allocator>& pool : pools_) {
      EXPECT_TRUE(eventually([&] {
        make_allocator(0, "direct")->trim();
        return pool.expired();
      }));
    }
  }

  Context pool_context(const char* spec = "pool") {
    Context context = Context::create(0);
    context.set_allocator(spec);
    pools_.push_back(context.allocator());
    return context;
  }

 private:
  std::vector<std::weak_ptr<Allocator>> pools_;
};

TEST_F(Sharing, ShowsTheSameMemoryAfterTheOwnersEarlierWork) {
  const Context owner = pool_context();
  const Context opener = Context::create(0);
  for (const std::size_t bytes : {1_KiB, 40_MiB}) {
    const auto buffer = owner.allocate_shareable<char>(bytes);
    const Pattern first = fresh_pattern(buffer);
    write(0, owner.stream(), first, slowly);
    const SharedView<char> shared(opener, share(buffer));
    ASSERT_EQ(shared.size(), bytes);
    EXPECT_TRUE(holds(0, opener.stream(), {shared.data(), bytes, first.value}));

    const Pattern second = fresh_pattern(shared.data(), bytes);
    write(0, opener.stream(), second);
    opener.synchronize();
    EXPECT_TRUE(holds(0, owner.stream(), {buffer.data(), bytes, second.value}));
  }
}

TEST_F(Sharing, OpeningWaitsForNoLaterShareAndNoOtherBuffer) {
  const Context owner = pool_context();
  const Context opener = Context::create(0);
  const auto buffer = owner.allocate_shareable<char>(1_KiB);
  const SharedHandle early = share(buffer);
  owner.synchronize();
  std::optional<SharedView<char>> opened_late;
  std::optional<Busy> busy(owner.stream());
  const SharedHandle late = share(buffer);
  const SharedView<char> opened_first(opener, early);
  EXPECT_TRUE(busy->still());
  std::jthread waiter([&] { opened_late.emplace(opener, late); });
  std::this_thread::sleep_for(slowly);
  const SharedView<char> opened_early(opener, early);
  EXPECT_TRUE(simulated() || busy->still());  // There, the other thread's wait has ended the work.
  busy.reset();
  waiter.join();
  EXPECT_EQ(opened_late->size(), 1_KiB);
}

TEST_F(Sharing, WorksOnEveryStrategyForTheGpusOwnMemory) {
  for (const char* spec : {"async", "caching", "direct", "pool:check"}) {
    const Context ctx = pool_context(spec);
    const auto buffer = ctx.allocate_shareable<char>(4000);
    const Pattern pattern = fresh_pattern(buffer);
    write(0, ctx.stream(), pattern);
    const SharedView<char> shared(ctx, share(buffer));
    EXPECT_TRUE(holds(0, ctx.stream(), {shared.data(), 4000, pattern.value})) << spec;
  }
}

TEST_F(Sharing, ReachesThatBufferAndOnlyZerosBesideIt) {
  const Context ctx = pool_context();
  write(0, ctx.stream(), fresh_pattern(ctx.allocate_shareable<char>(2_MiB)));
  ctx.allocator()->trim();
  const auto before = ctx.allocate<char>(4000);
  const auto buffer = ctx.allocate_shareable<char>(4000);
  const auto after = ctx.allocate_shareable<char>(4000);
  const std::array patterns{fresh_pattern(before), fresh_pattern(after)};
  write(0, ctx.stream(), patterns);

  const SharedView<char> shared(ctx, share(buffer));
  ASSERT_EQ(reinterpret_cast<std::uintptr_t>(shared.data()) % 2_MiB, 0U);
  EXPECT_TRUE(holds(0, ctx.stream(), {shared.data(), 2_MiB, 0}));
  write(0, ctx.stream(), fresh_pattern(shared.data(), 2_MiB));
  check(0, ctx.stream(), patterns);
  EXPECT_EQ(mismatches(0), 0U);
}

TEST_F(Sharing, WorksForAViewAnEmptyBufferAndABudgets) {
  const Context ctx = pool_context();
  ctx.set_allocator(make_budget(ctx.allocator(), 1_GiB));
  const auto buffer = ctx.allocate_shareable<char>(5_MiB);
  const View<char> part = buffer.view(3_MiB, 1_KiB);
  const Pattern pattern = fresh_pattern(part.data(), 1_KiB);
  write(0, ctx.stream(), pattern, slowly);
  const SharedView<char> shared(ctx, share(part));
  EXPECT_EQ(shared.size(), 1_KiB);
  EXPECT_TRUE(holds(0, ctx.stream(), {shared.data(), 1_KiB, pattern.value}));
  EXPECT_EQ(SharedView<int>(ctx, share(ctx.allocate_shareable<int>(0))).size(), 0U);
}

TEST_F(Sharing, GrowthEndsOldHandlesAndLeavesOpenViewsTheOldMemory) {
  const Context ctx = pool_context();
  auto buffer = ctx.allocate_shareable<char>(1_KiB);
  const Pattern first = fresh_pattern(buffer);
  write(0, ctx.stream(), first);
  const SharedHandle old_handle = share(buffer);
  const SharedView<char> old_view(ctx, old_handle);

  buffer.resize(30_MiB);
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, old_handle)),
              HasSubstr("stale"));
  const SharedView<char> new_view(ctx, share(buffer));
  EXPECT_EQ(new_view.size(), 30_MiB);
  EXPECT_TRUE(holds(0, ctx.stream(), {new_view.data(), 1_KiB, first.value}));
  write(0, ctx.stream(), fresh_pattern(buffer));
  EXPECT_TRUE(holds(0, ctx.stream(), {old_view.data(), 1_KiB, first.value}));
}

TEST_F(Sharing, AReadOnlyHandleOpensOnlyAsConstantElements) {
  const Context ctx = pool_context();
  const auto buffer = ctx.allocate_shareable<char>(1_KiB);
  buffer.zero();
  const View<const char> constant = buffer;
  for (const SharedHandle& handle : {share(buffer, Permission::read_only), share(constant)}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, handle)),
                HasSubstr("read-only"));
    const SharedView<const char> shared(ctx, handle);
    EXPECT_EQ(shared.view().to_host(), std::vector<char>(1_KiB, 0));
  }
  EXPECT_EQ(SharedView<const char>(ctx, share(buffer)).size(), 1_KiB);
}

TEST_F(Sharing, KeepsAFreedBlockUntilItIsClosed) {
  const Context ctx = pool_context("pool:limit=64MiB");
  auto buffer = ctx.allocate_shareable<char>(40_MiB);
  const Pattern pattern = fresh_pattern(buffer);
  write(0, ctx.stream(), pattern);
  const SharedHandle handle = share(buffer);
  std::optional<SharedView<char>> shared(std::in_place, ctx, handle);
  buffer = {};

  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, handle)), HasSubstr("stale"));
  EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, ctx.allocate<char>(40_MiB)),
              HasSubstr("Other processes still have 40.00 MiB"));
  check(0, ctx.stream(), {shared->data(), 40_MiB, pattern.value}, slowly);
  shared.reset();
  EXPECT_TRUE(is_returned(ctx));
  EXPECT_EQ(mismatches(0), 0U);
}

TEST_F(Sharing, RefusesWhatCannotWorkAndSaysWhy) {
  const Context ctx = pool_context();
  const auto buffer = ctx.allocate_shareable<char>(7);
  const SharedHandle handle = share(buffer);
  for (std::size_t at = 0; at < handle.size(); ++at) {
    SharedHandle damaged = handle;
    damaged.at(at) ^= std::byte{0x10};
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, damaged)),
                HasSubstr("damaged"));
  }
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, std::span(handle).first(9))),
              HasSubstr("not 9"));
  EXPECT_THROW(SharedView<int>(ctx, handle), InvalidArgument);
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, SharedView<char>(Context::host(), handle)),
              HasSubstr("host"));
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, share(ctx.allocate<char>(1))),
              HasSubstr("Context::allocate_shareable"));
  EXPECT_THROW(std::ignore = share(ctx.view(buffer.data(), 8)), Unsupported);
  EXPECT_THROW(std::ignore = share(Context::host().allocate<char>(1)), Unsupported);
}

/// The simulator gives each process a machine of its own, so their contents are not shared there.
void expect_holds(const Context& context, const Pattern& pattern) {
  if (!simulated()) {
    EXPECT_TRUE(holds(0, context.stream(), pattern));
  }
}

class TwoProcesses : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!is_child()) {
      QUARRY_NEEDS_GPUS(1);
    }
  }
};

TEST_F(TwoProcesses, TheOpenerKeepsItsViewWhenTheOwnerIsKilled) {
  in_child([] {
    const OtherProcess owner([](const OtherProcess& parent) {
      const Context ctx = Context::create(0);
      const auto buffer = ctx.allocate_shareable<char>(20_MiB);
      write(0, ctx.stream(), {buffer.data(), 20_MiB, 1}, slowly);
      parent.send(share(buffer));
      std::ignore = parent.receive<char>();
      expect_holds(ctx, {buffer.data(), 20_MiB, 2});
      parent.send('.');
      pause();
    });
    const Context ctx = Context::create(0);
    const auto handle = owner.receive<SharedHandle>();
    const SharedView<char> shared(ctx, handle);
    expect_holds(ctx, {shared.data(), 20_MiB, 1});
    write(0, ctx.stream(), {shared.data(), 20_MiB, 2});
    ctx.synchronize();
    owner.send('.');
    std::ignore = owner.receive<char>();

    owner.join(SIGKILL);
    EXPECT_TRUE(holds(0, ctx.stream(), {shared.data(), 20_MiB, 2}));
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, handle)), HasSubstr("stale"));
  });
}

TEST_F(TwoProcesses, TheOwnerGetsItsMemoryBackWhenTheOpenerIsKilled) {
  in_child([] {
    const OtherProcess opener([](const OtherProcess& parent) {
      const Context ctx = Context::create(0);
      const SharedView<char> shared(ctx, parent.receive<SharedHandle>());
      for (int i = 0; i < 100; ++i) write(0, ctx.stream(), {shared.data(), 20_MiB, 1}, slowly);
      parent.send('.');
      pause();
    });
    const Context ctx = Context::create(0);
    auto buffer = ctx.allocate_shareable<char>(20_MiB);
    opener.send(share(buffer));
    std::ignore = opener.receive<char>();
    buffer = {};
    ctx.allocator()->trim();
    EXPECT_GE(ctx.allocator()->stats().reserved_bytes, 20_MiB);

    opener.join(SIGKILL);
    EXPECT_TRUE(is_returned(ctx));
    buffer = ctx.allocate_shareable<char>(20_MiB);
    write(0, ctx.stream(), {buffer.data(), 20_MiB, 2});
    check(0, ctx.stream(), {buffer.data(), 20_MiB, 2}, slowly);
    EXPECT_EQ(mismatches(0), 0U);
  });
}

TEST_F(TwoProcesses, AWriteThroughAReadOnlyHandleFaultsAndChangesNothing) {
  if (simulated()) GTEST_SKIP() << "needs a GPU, since simulated processes share no contents";
  in_child([] {
    const OtherProcess reader([](const OtherProcess& parent) {
      const Context ctx = Context::create(0);
      const SharedView<const char> shared(ctx, parent.receive<SharedHandle>());
      // NOLINTNEXTLINE(*-const-cast): the mistake under test.
      write(0, ctx.stream(), {const_cast<char*>(shared.data()), 1_KiB, 2});
      parent.send(cudaStreamSynchronize(ctx.stream()) != cudaSuccess);
      pause();
    });
    const Context ctx = Context::create(0);
    const auto buffer = ctx.allocate_shareable<char>(1_KiB);
    write(0, ctx.stream(), {buffer.data(), 1_KiB, 1});
    reader.send(share(buffer, Permission::read_only));
    EXPECT_TRUE(reader.receive<bool>());
    reader.join(SIGKILL);
    EXPECT_TRUE(holds(0, ctx.stream(), {buffer.data(), 1_KiB, 1}));
  });
}

TEST_F(TwoProcesses, AnotherUserIsRefused) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to become another user";
  in_child([] {
    const OtherProcess stranger([](const OtherProcess& parent) {
      const Context ctx = Context::create(0);
      ASSERT_EQ(setuid(65534), 0);
      const auto handle = parent.receive<SharedHandle>();
      EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, SharedView<char>(ctx, handle)),
                  HasSubstr("another user"));
    });
    const auto buffer = Context::create(0).allocate_shareable<char>(1_KiB);
    stranger.send(share(buffer));
    EXPECT_EQ(stranger.join(), 0);
  });
}

}  // namespace
}  // namespace quarry::test
