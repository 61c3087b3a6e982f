// A strategy that can grow waits for no other stream, and one that does wait holds nobody up.

#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <thread>

#include "harness/child.hpp"
#include "harness/conformance.hpp"

namespace quarry::test {
namespace {

using namespace std::chrono_literals;

class Waiting : public Conformance {};
INSTANTIATE_TEST_SUITE_P(, Waiting,
                         ::testing::Values(Subject{.strategy = "pinned"},
                                           Subject{.strategy = "caching"},
                                           Subject{.strategy = "async"}),
                         ::testing::PrintToStringParamName());

TEST_P(Waiting, AStreamRunsOnWhileAnotherHoldsUpManyFreedBlocks) {
  const Stream other = new_stream();
  use_briefly(1_KiB, other);  // Loading a kernel may wait for the device.
  drain(device());
  const Busy busy(stream());
  for (int round = 0; round < 12; ++round) give(take(32_MiB));
  use_briefly(32_MiB, other);
  other.synchronize();
  EXPECT_TRUE(busy.still());
}

/// A fork waits for every lock, and the host function's free waits for the fork. So a trim that
/// waited for the host function under a lock would never end.
void fork_during_a_trim(const char* spec) {
  alarm(60);
  const Context ctx = Context::create(0);
  ctx.set_allocator(spec);
  auto dropped = ctx.allocate<int>(1000);
  const auto drop_later = [](void* buffer) {
    std::this_thread::sleep_for(300ms);
    *static_cast<Buffer<int>*>(buffer) = {};
  };
  {
    const auto cached = ctx.allocate<int>(1000);
    ok(cudaLaunchHostFunc(ctx.stream(), drop_later, &dropped));
  }
  std::jthread trimmer([&] { ctx.allocator()->trim(); });
  std::this_thread::sleep_for(100ms);
  const pid_t child = fork();
  if (child == 0) std::_Exit(EXIT_SUCCESS);
  EXPECT_EQ(waitpid(child, nullptr, 0), child);
  trimmer.join();
  ctx.synchronize();
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
}

class ForkDuringATrim : public ::testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(, ForkDuringATrim, ::testing::Values("pinned", "caching", "async"),
                         [](const auto& info) { return info.param; });

TEST_P(ForkDuringATrim, EndsAlthoughAHostFunctionFreesABuffer) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] { fork_during_a_trim(GetParam()); });
}

}  // namespace
}  // namespace quarry::test
