#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <functional>
#include <optional>
#include <thread>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/eventually.hpp"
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
  const auto neighbour = owner.allocate<char>(1_KiB);
  for (const std::size_t bytes : {1_KiB, 40_MiB}) {
    const auto buffer = owner.allocate<char>(bytes);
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
  const auto buffer = owner.allocate<char>(1_KiB);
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

TEST_F(Sharing, WorksForAGrownBufferAnEmptyOneAndABudgets) {
  const Context ctx = pool_context();
  ctx.set_allocator(make_budget(ctx.allocator(), 1_GiB));
  const auto before = ctx.allocate<char>(5_MiB);
  auto buffer = ctx.allocate<char>(30_MiB);
  const auto after = ctx.allocate<char>(5_MiB);
  buffer.resize(60_MiB);
  const Pattern pattern = fresh_pattern(buffer);
  write(0, ctx.stream(), pattern);
  const SharedView<char> shared(ctx, share(buffer));
  EXPECT_TRUE(holds(0, ctx.stream(), {shared.data(), 60_MiB, pattern.value}));
  EXPECT_EQ(SharedView<int>(ctx, share(ctx.allocate<int>(0))).size(), 0U);
}

TEST_F(Sharing, KeepsAFreedBlockUntilItIsClosed) {
  const Context ctx = pool_context("pool:limit=64MiB");
  auto buffer = ctx.allocate<char>(40_MiB);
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
  const auto buffer = ctx.allocate<char>(7);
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
  EXPECT_THAT(QUARRY_MESSAGE(Unsupported, share(pool_context("direct").allocate<char>(1))),
              HasSubstr("needs pool"));
  EXPECT_THROW(std::ignore = share(Context::host().allocate<char>(1)), Unsupported);
}

/// A process that was forked before CUDA started, and two pipes between it and its parent.
class OtherProcess {
 public:
  explicit OtherProcess(const std::function<void(const OtherProcess&)>& body) {
    std::array<int, 2> down{};
    std::array<int, 2> up{};
    EXPECT_EQ(pipe(down.data()) + pipe(up.data()), 0);
    id_ = fork();
    in_ = id_ == 0 ? down[0] : up[0];
    out_ = id_ == 0 ? up[1] : down[1];
    close(id_ == 0 ? down[1] : up[1]);
    if (id_ != 0) return;
    body(*this);
    std::_Exit(EXIT_SUCCESS);
  }

  template <class T>
  void send(const T& value) const {
    EXPECT_EQ(::write(out_, &value, sizeof value), sizeof value);
  }

  template <class T>
  [[nodiscard]] T receive() const {
    T value{};
    EXPECT_EQ(read(in_, &value, sizeof value), sizeof value);
    return value;
  }

  /// Waits for its end, and returns its status.
  int join(int signal = 0) const {  // NOLINT(*-nodiscard)
    kill(id_, signal);
    int status = -1;
    waitpid(id_, &status, 0);
    return status;
  }

 private:
  pid_t id_;
  int in_;
  int out_;
};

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
      const auto buffer = ctx.allocate<char>(20_MiB);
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
    auto buffer = ctx.allocate<char>(20_MiB);
    opener.send(share(buffer));
    std::ignore = opener.receive<char>();
    buffer = {};
    ctx.allocator()->trim();
    EXPECT_GE(ctx.allocator()->stats().reserved_bytes, 20_MiB);

    opener.join(SIGKILL);
    EXPECT_TRUE(is_returned(ctx));
    buffer = ctx.allocate<char>(20_MiB);
    write(0, ctx.stream(), {buffer.data(), 20_MiB, 2});
    check(0, ctx.stream(), {buffer.data(), 20_MiB, 2}, slowly);
    EXPECT_EQ(mismatches(0), 0U);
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
    const auto buffer = Context::create(0).allocate<char>(1_KiB);
    stranger.send(share(buffer));
    EXPECT_EQ(stranger.join(), 0);
  });
}

}  // namespace
}  // namespace quarry::test
