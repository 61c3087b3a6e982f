// Frees inside `cudaLaunchHostFunc`, where no CUDA call works.

#include <functional>

#include <quarry/raw.hpp>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

void run_as_host_function(cudaStream_t stream, std::function<void()> step) {
  ok(cudaLaunchHostFunc(
      stream, [](void* data) { (*static_cast<std::function<void()>*>(data))(); }, &step));
  ok(cudaStreamSynchronize(stream));
}

TEST_P(EveryGpuStrategy, TakesBackABufferThatIsDroppedInAHostFunction) {
  remake("limit=200MiB");
  const RawStream runner = raw_stream();
  for (int round = 0; round < 8; ++round) {
    // The buffer is the last owner of its stream, which is still busy.
    std::optional<Context> context = Context::create(device());
    context->set_allocator(allocator);
    auto buffer = context->allocate<char>(64_MiB);
    const Pattern pattern = fresh_pattern(buffer.data(), 1_MiB);
    write(device(), context->stream(), pattern);
    check(device(), context->stream(), pattern, slowly);
    context.reset();
    run_as_host_function(runner.get(), [&] { buffer = {}; });
    EXPECT_EQ(stats().live_bytes, 0U);
    const Pattern next = take(64_MiB);
    write(device(), stream(), {next.pointer, 1_MiB, next.value});
    give(next);
  }
}

TEST_P(EveryGpuStrategy, TakesBackBareAndRawBlocksThatAreFreedInAHostFunction) {
  const Context context = new_context();
  const Stream user = new_stream();
  const RawStream runner = raw_stream();
  const Pattern bare = take(1_MiB, user.get());
  const Pattern raw = fresh_pattern(allocate_raw(context, 1_MiB), 1_MiB);
  for (const Pattern& block : {bare, raw}) {
    write(device(), user, block);
    check(device(), user, block, slowly);
  }
  run_as_host_function(runner.get(), [&] {
    give(bare, user.get());
    EXPECT_TRUE(free_raw(raw.pointer));
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, take(1_KiB)), HasSubstr("host function"));
  });
  use_briefly(1_MiB, stream());
}

}  // namespace
}  // namespace quarry::test
