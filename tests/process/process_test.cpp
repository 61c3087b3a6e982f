// Exit, fork, device reset and sticky errors. Starting CUDA is slow, so each child process takes
// every strategy through its fault at once.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <list>
#include <thread>
#include <vector>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

/// A context of one strategy, with memory both live and cached.
struct InUse {
  explicit InUse(const Subject& subject, Context given)
      : name(subject.spec()), context(std::move(given)) {
    context.set_allocator(name);
    buffer = context.allocate<char>(1_MiB);
    write(context.device(), context.stream(), fresh_pattern(buffer));
    const auto cached = context.allocate<char>(1_MiB);
    const auto allocator = context.allocator();
    allocator->deallocate(allocator->allocate(1_KiB, context.stream().get()), 1_KiB,
                          context.stream().get());
  }

  std::string name;
  Context context;
  Buffer<char> buffer;
};

std::list<InUse> every_strategy_in_use(Device device) {
  std::list<InUse> all;
  for (const Subject& subject : subjects_on(device)) {
    all.emplace_back(subject, Context::create(device));
  }
  return all;
}

void expect_works(const Context& context) {
  const auto buffer = context.allocate<char>(1_MiB);
  const Pattern pattern = fresh_pattern(buffer);
  write(context.device(), context.stream(), pattern);
  EXPECT_TRUE(holds(context.device(), context.stream(), pattern));
}

// Made before CUDA starts, and so destroyed after it has shut down.
std::list<InUse> global_users;

class Process : public OnEachDevice {};
QUARRY_RUN_ON_EACH_DEVICE(Process);

TEST_P(Process, ExitsSilentlyWithGlobalStaticAndThreadLocalBuffers) {
  in_child([] {
    const auto hold_in_this_thread = [] {
      thread_local std::list<InUse> users;
      users = every_strategy_in_use(device());
    };
    global_users = every_strategy_in_use(device());
    global_users.emplace_back(subjects_on(device()).front(), Context::for_device(device()));
    static const auto static_users = every_strategy_in_use(device());
    hold_in_this_thread();
    std::jthread(hold_in_this_thread).join();
  });
}

TEST_P(Process, AForkDropsItsBuffersSilentlyAndCanAllocateOnlyOnTheHost) {
  in_child([] {
    auto users = every_strategy_in_use(device());
    const pid_t fork_id = fork();
    if (fork_id == 0) {
      alarm(10);
      for (InUse& user : users) {
        SCOPED_TRACE(user.name);
        user.buffer = {};
        if (device().is_host()) {
          expect_works(user.context);
        } else {
          EXPECT_THAT(QUARRY_MESSAGE(DeviceLost, user.context.allocate<char>(1_MiB)),
                      HasSubstr("fork"));
          EXPECT_THAT(QUARRY_MESSAGE(DeviceLost, Context::create(device())), HasSubstr("fork"));
        }
      }
      users.clear();
      expect_works(Context::host());
      std::_Exit(EXIT_SUCCESS);
    }
    int status = -1;
    waitpid(fork_id, &status, 0);
    EXPECT_EQ(status, 0);
    for (const InUse& user : users) expect_works(user.context);
  });
}

TEST(DeviceReset, LeavesOldObjectsHarmlessAndNewOnesWorking) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    auto old = every_strategy_in_use(0);
    const Context standard = Context::for_device(0);
    auto standard_buffer = standard.allocate<char>(1_MiB);
    const Event event(old.front().context.stream());
    ok(cudaDeviceReset());

    // New blocks may have the old ones' addresses, and must survive the old ones' frees.
    auto fresh = every_strategy_in_use(0);
    std::vector<Pattern> patterns;
    for (const InUse& user : fresh) {
      patterns.push_back(fresh_pattern(user.buffer));
      write(0, user.context.stream(), patterns.back());
    }
    drain(0);

    standard_buffer = {};
    for (InUse& user : old) {
      SCOPED_TRACE(user.name);
      user.buffer = {};
      try {
        expect_works(user.context);
      } catch (const DeviceLost& error) {
        EXPECT_THAT(error.what(), HasSubstr("reset"));
      }
    }
    EXPECT_THAT(QUARRY_MESSAGE(DeviceLost, event.synchronize()), HasSubstr("reset"));
    old.clear();

    expect_works(Context::for_device(0));
    expect_works(Context::create(0));
    check(0, cudaStreamLegacy, patterns);
    EXPECT_EQ(mismatches(0), 0U);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);

    // Many programs end like this, with their buffers still in scope.
    ok(cudaDeviceReset());
  });
}

TEST(DeviceReset, LeavesOldCachesWithinReachOfAFullDevice) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    for (const char* spec : {"pool", "async"}) {
      SCOPED_TRACE(spec);
      ok(cudaSetDevice(0));
      const auto old = make_allocator(0, spec);
      const RawStream::pointer bare = raw_stream().release();  // The reset destroys it.
      old->deallocate(old->allocate(768_MiB, bare), 768_MiB, bare);
      ok(cudaDeviceReset());

      ok(cudaSetDevice(0));
      const auto crowd = crowd_device(256_MiB);
      EXPECT_NO_THROW(std::ignore = Context::create(0).allocate<char>(512_MiB));
      EXPECT_EQ(old->stats().reserved_bytes, 0U);
    }
  });
}

TEST(DeviceReset, LetsATrimGiveBackTheBlocksThatAreFreedAfterIt) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    for (const char* spec : {"pool", "async"}) {
      SCOPED_TRACE(spec);
      ok(cudaSetDevice(0));
      const auto old = make_allocator(0, spec);
      void* small = old->allocate(1000, cudaStreamLegacy);
      void* large = old->allocate(64_MiB, cudaStreamLegacy);
      ok(cudaDeviceReset());

      ok(cudaSetDevice(0));
      old->deallocate(small, 1000, cudaStreamLegacy);
      old->deallocate(large, 64_MiB, cudaStreamLegacy);
      old->trim();
      EXPECT_EQ(old->stats().reserved_bytes, 0U);
    }
  });
}

TEST(StickyError, IsNamedAndLeavesFreesHarmless) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    auto users = every_strategy_in_use(0);
    crash_device();
    for (InUse& user : users) {
      SCOPED_TRACE(user.name);
      user.buffer = {};
      EXPECT_THAT(QUARRY_MESSAGE(CudaError, user.context.allocate<char>(1_MiB)),
                  HasSubstr("cudaErrorIllegalAddress"));
      EXPECT_THAT(QUARRY_MESSAGE(CudaError, user.context.synchronize()),
                  HasSubstr("cudaErrorIllegalAddress"));
    }
    EXPECT_THAT(QUARRY_MESSAGE(CudaError, Context::create(0)),
                HasSubstr("cudaErrorIllegalAddress"));
  });
}

}  // namespace
}  // namespace quarry::test
