// Frees, and the ends of streams and allocators, inside `cudaLaunchHostFunc`, where no CUDA call
// works.

#include <functional>

#include <quarry/detail/cleanup.hpp>
#include <quarry/detail/gpu_source.hpp>
#include <quarry/raw.hpp>

#include "harness/child.hpp"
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
    EXPECT_EQ(find_raw(raw.pointer).value_or(RawBlock()).bytes, 1_MiB);
    EXPECT_TRUE(free_raw(raw.pointer));
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, take(1_KiB)), HasSubstr("host function"));
  });
  use_briefly(1_MiB, stream());
}

TEST_P(EveryGpuStrategy, TakesBackAStreamOrderedBlockThatIsFreedThereAsByCudaFree) {
  const Pattern block = take(1_MiB);
  write(device(), stream(), block, slowly);
  run_as_host_function(raw_stream().get(), [&] {
    detail::deallocate_from_every_stream(*allocator, block.pointer, block.bytes, stream());
  });
}

TEST_P(EveryGpuStrategy, StaysLevelWhileAHostFunctionFreesOnABareStreamInALoop) {
  const RawStream bare = raw_stream();
  for (int round = 0; round < 40; ++round) {
    const Pattern block = take(8_MiB, bare.get());
    run_as_host_function(bare.get(), [&] { give(block, bare.get()); });
  }
  EXPECT_LE(stats().reserved_bytes, 20 * 8_MiB);
}

TEST_P(EveryGpuStrategy, KeepsTheMemoryOfABusyStreamThatEndsInAHostFunction) {
  const RawStream runner = raw_stream();
  for (const bool is_borrowed : {false, true}) {
    remake("limit=64MiB");
    const Context keeps_the_cache = new_context();
    RawStream own = raw_stream();
    std::optional<Stream> worker = is_borrowed ? Stream::borrow(0, own.get()) : new_stream();
    const Pattern block = take(40_MiB, *worker);
    write(device(), *worker, block, slowly);
    give(block, *worker);
    run_as_host_function(runner.get(), [&] { worker.reset(); });
    own.reset();
    const Pattern next = take(40_MiB);
    write(device(), stream(), next);
    drain(device());
    EXPECT_TRUE(holds(device(), stream(), next));
    give(next);
  }
}

// The suite's own check finds any memory, stream or event that was not given back.
TEST_P(EveryGpuStrategy, GivesBackAllThatEndsInAHostFunction) {
  const RawStream runner = raw_stream();
  std::optional<Context> context = Context::create(device());
  context->set_allocator(make_budget(subject().make(), 1_GiB));
  std::optional<Event> event(context->stream());
  {
    const auto temporary = context->allocate<char>(32_MiB);
    write(device(), context->stream(), fresh_pattern(temporary), slowly);
  }
  use_briefly(32_MiB, stream());
  const std::size_t free_before = device().memory().free_bytes;
  run_as_host_function(runner.get(), [&] {
    event.reset();
    context.reset();
    allocator.reset();
  });
  detail::finish_cleanup();
  if (subject().caches && !subject().host_visible) {
    EXPECT_GE(device().memory().free_bytes, free_before + 64_MiB);
  }
}

TEST(HostFunction, GivesBackTheDefaultPoolWithItsLastContext) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const RawStream runner = raw_stream();
    std::optional<Context> context = Context::create(0);
    std::ignore = context->allocate<char>(1_GiB);
    const std::size_t free_before = Device(0).memory().free_bytes;
    run_as_host_function(runner.get(), [&] { context.reset(); });
    detail::finish_cleanup();
    EXPECT_GE(Device(0).memory().free_bytes, free_before + 1_GiB - 128_MiB);
  });
}

}  // namespace
}  // namespace quarry::test
