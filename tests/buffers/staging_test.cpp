#include <cuda_runtime_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <thread>

#include "buffers/staging_scope.hpp"
#include "factories/fixture.hpp"
#include "harness/child.hpp"
#include "harness/cuda.hpp"

namespace quarry::test {
namespace {

bool round_trip(const Context& ctx, std::size_t count = 50'000) {
  std::vector<int> values(count);
  std::iota(values.begin(), values.end(), 0);
  return ctx.upload(values).to_host() == values;
}

/// Call it from the main thread, whose id is that of the process.
[[maybe_unused]] void wait_for_other_threads_to_sleep() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    if (thread.path().filename() == std::to_string(getpid())) continue;
    for (std::string status; std::getline(std::ifstream(thread.path() / "stat"), status) &&
                             status.find(") S ") == std::string::npos;) {
      std::this_thread::yield();
    }
  }
}

TEST(Staging, BadOptionsAreNamedAndChangeNothing) {
  EXPECT_THAT([] { set_staging_options({.pinned_bytes = 100}); }, refused_for("64 KiB"));
  EXPECT_THAT([] { set_staging_options({.pinned_bytes = 0, .threads = 0}); },
              refused_for("threads"));
  EXPECT_EQ(staging_options().pinned_bytes, StagingOptions().pinned_bytes);
}

TEST(Staging, WorksAfterEachDeviceReset) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    set_staging_options(stage_everything);
    for (int job = 0; job < 2; ++job) {
      EXPECT_TRUE(round_trip(Context::for_device(0)));
      ok(cudaDeviceReset());
    }
    set_staging_options({});
  });
}

TEST(BuffersAfterAReset, SayWhyTheyCannotBeUsed) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const Context contexts[] = {Context::create(0), Context::for_device(0)};
    contexts[1].set_allocator("direct");
    const Buffer<int> buffers[] = {contexts[0].allocate<int>(10), contexts[1].allocate<int>(10)};
    ok(cudaSetDevice(0));
    ok(cudaDeviceReset());
    for (const auto& old : buffers) {
      EXPECT_THROW((void)old.to_host(), DeviceLost);
      EXPECT_THROW(old.zero(), DeviceLost);
      EXPECT_THROW(contexts[1].fill(old, 1), DeviceLost);
    }
  });
}

TEST(Staging, WorksWhileTheProcessExits) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    set_staging_options(stage_everything);
    const Context ctx = Context::for_device(0);
    EXPECT_TRUE(round_trip(ctx));
    ASSERT_EQ(std::atexit([] {
                if (!round_trip(Context::for_device(0))) std::abort();
              }),
              0);
  });
}

TEST(Staging, DoesNotHangAForkedChild) {
  QUARRY_NEEDS_GPUS(1);
  const StagingScope staging(stage_everything);
  const auto buffer = Context::create(0).upload(std::vector<int>(50'000));
#ifdef __SANITIZE_ADDRESS__
  // A helper that is still starting may hold a lock of AddressSanitizer's heap, and that lock would
  // stay held in the child.
  wait_for_other_threads_to_sleep();
#endif
  const pid_t child = fork();
  if (child == 0) {
    alarm(10);
    set_staging_options({});
    try {
      (void)buffer.to_host();
    } catch (const DeviceLost&) {
      _exit(round_trip(Context::host()) ? 0 : 1);
    }
    _exit(1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace quarry::test
