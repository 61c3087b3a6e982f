// Threads whose current context is not the primary one, so that stream 0 is another stream.

#include <quarry/detail/frameworks.hpp>

#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

/// `write` and `check` would make the primary context current.
void launch_here(platform::Action action, const Pattern& pattern,
                 std::chrono::microseconds delay = {}) {
  ok(platform::launch(action, cudaStreamLegacy, {&pattern, 1}, delay));
}

Stream pytorchs(cudaStream_t stream) {
  return framework_stream(detail::Framework::pytorch, 0, stream,
                          detail::StreamLifetime::outlives_its_blocks);
}

TEST_P(EveryGpuStrategy, ServesAFrameworkOnAGreenContextsDefaultStream) {
  remake("limit=64MiB");
  const Stream home = pytorchs(nullptr);
  const auto green = enter_new_context(ContextKind::green);
  const Pattern block = take(40_MiB, home);
  launch_here(platform::Action::write, block);
  launch_here(platform::Action::check, block, slowly);
  give(block, home);
  use_briefly(40_MiB, pytorchs(stream()));
}

TEST_P(EveryGpuStrategy, FreesBehindAGreenContextsDefaultStream) {
  for (const bool is_declared : {false, true}) {
    remake("limit=64MiB");
    const Stream home = is_declared ? pytorchs(stream()) : Stream::legacy(0);
    const Pattern block = take(40_MiB, home);
    drain(0);
    const auto green = enter_new_context(ContextKind::green);
    launch_here(platform::Action::write, block);
    launch_here(platform::Action::check, block, slowly);
    if (is_declared) allocator->use_on(block.pointer, Stream::legacy(0));
    give(block, home);
    use_briefly(40_MiB, is_declared ? home : stream());
    allocator->trim();
  }
}

TEST_P(EveryGpuStrategy, RefusesTheStreamsOfOtherContextsThatItCannotFollow) {
  const Stream legacy = Stream::legacy(0);
  const Stream frameworks = pytorchs(nullptr);
  use_briefly(1_KiB, legacy);  // The cache could now serve the requests below.
  use_briefly(1_KiB, frameworks);
  {
    const auto green = enter_new_context(ContextKind::green);
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, take(1_KiB, legacy)), HasSubstr("green context"));
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, legacy.synchronize()), HasSubstr("green context"));
  }
  const auto separate = enter_new_context(ContextKind::separate);
  for (const Stream& refused : {legacy, frameworks}) {
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, take(1_KiB, refused)), HasSubstr("cuCtxCreate"));
  }
  give(take(1_KiB));  // Quarry's own streams are the primary context's whichever is current.
}

// The simulator has a second GPU, and a real machine can make a second context on any.
TEST_P(EveryGpuStrategy, FreesBehindABareStreamOfAnotherContextButAllocatesOnNone) {
  const Pattern block = take(1_MiB);
  drain(0);
  const CurrentDevice current(simulated() ? 1 : 0);
  const auto separate = simulated() ? nullptr : enter_new_context(ContextKind::separate);
  const RawStream other = raw_stream();
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, Stream::borrow(0, other.get())),
              HasSubstr("primary context"));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, take(1_KiB, other.get())),
              HasSubstr("primary context"));

  ok(platform::launch(platform::Action::write, other.get(), std::array{Pattern{}}, slowly));
  give(block, other.get());
  allocator->trim();
  EXPECT_EQ(cudaStreamQuery(other.get()), cudaSuccess);
}

}  // namespace
}  // namespace quarry::test
