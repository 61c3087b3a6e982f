// Random programs that are right on the allocators that Quarry replaces are right on Quarry. The
// simulator fails a test on any reuse or unmap that a contract forbids. A real GPU shows those that
// change a value.

#include "requests/random_program.hpp"

#include "harness/platform.hpp"
#include "harness/wrapper.hpp"

namespace quarry::test {
namespace {

constexpr std::size_t steps = 250;

class RandomPrograms : public Conformance {
 protected:
  /// Every byte of host memory is really written and read.
  static std::size_t largest_block() { return subject().host_visible ? 64_KiB : 24_MiB; }

  static std::uint64_t seed_count() {
    const bool is_pool = subject().strategy == "pool" && subject().asynchronous();
    return is_pool ? (simulated() ? 60 : 12) : (simulated() ? 6 : 2);
  }

  /// From one at which many requests are refused to none.
  void set_limit_for(std::uint64_t seed) {
    const std::size_t blocks = std::array{3, 6, 12, 0}.at(seed % 4);
    remake(blocks != 0 ? "limit=" + std::to_string(blocks * largest_block()) : "");
  }
};

INSTANTIATE_TEST_SUITE_P(EveryGpuStrategy, RandomPrograms, ::testing::ValuesIn(subjects_on(0)),
                         ::testing::PrintToStringParamName());

TEST_P(RandomPrograms, KeepTheirContracts) {
  for (std::uint64_t seed = 0; seed < seed_count() && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    set_limit_for(seed);
    RandomProgram(new_context(), {.seed = seed, .largest_block = largest_block()}).run(steps);
    EXPECT_EQ(mismatches(0), 0U);
  }
}

TEST_P(RandomPrograms, KeepThemInABudgetAndInAUsersWrapper) {
  for (std::uint64_t seed = 0; seed < seed_count() / 2 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    set_limit_for(seed);
    for (const auto& outer : {make_budget(allocator, 10 * largest_block()),
                              std::shared_ptr<Allocator>(std::make_shared<Wrapper>(allocator))}) {
      if (!outer->limit()) outer->set_limit(20 * largest_block());
      const Context context = Context::create(0);
      context.set_allocator(outer);
      RandomProgram(context, {.seed = seed, .largest_block = largest_block()}).run(steps);
      EXPECT_EQ(mismatches(0), 0U);
    }
  }
}

TEST_P(RandomPrograms, RuinNoCaptureOnAnotherStream) {
  set_limit_for(1);
  const Context context = new_context();
  const Stream captured = new_stream();
  const Capture capture(captured, cudaStreamCaptureModeRelaxed);
  RandomProgram(context, {.seed = 1, .largest_block = largest_block()}).run(steps);
  context.allocator()->trim();
  EXPECT_TRUE(capture.valid());
}

TEST_P(RandomPrograms, NeverWaitForAStalledConsumerWhileThereIsRoom) {
  if (!subject().asynchronous()) GTEST_SKIP() << "this strategy waits by design";
  if (!simulated()) GTEST_SKIP() << "a real GPU has few queues, which its streams share";
  for (std::uint64_t seed = 0; seed < seed_count() && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    remake({});
    RandomProgram program(new_context(),
                          {.seed = seed, .largest_block = largest_block(), .may_wait = false});
    const Busy stalled(program.consumer());
    program.run(steps);
    program.finish_producers();
    EXPECT_TRUE(stalled.still());
  }
}

}  // namespace
}  // namespace quarry::test
