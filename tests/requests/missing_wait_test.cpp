// The proof that the suite can fail: an allocator that omits the wait between streams is caught.

#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include "harness/conformance.hpp"
#include "requests/random_program.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

/// Hands one block to whichever stream asks, with or without a wait for the one that freed it.
class OneBlock final : public Allocator {
 public:
  explicit OneBlock(bool waits) : Allocator(0), waits_(waits) {}

 private:
  void* do_allocate(std::size_t /*bytes*/, StreamRef stream) override {
    if (waits_ && freed_) ok(cudaStreamWaitEvent(stream, freed_.get()));
    return memory_.get();
  }

  void do_deallocate(void* /*pointer*/, std::size_t /*bytes*/, StreamRef stream) noexcept override {
    freed_ = raw_event(stream);
  }

  bool waits_;
  RawMemory memory_ = raw_memory(1_KiB);
  RawEvent freed_;
};

void pass_block_between_streams(Allocator& allocator) {
  for (const Stream& stream : {Stream::create(0), Stream::create(0)}) {
    void* const pointer = allocator.allocate(1_KiB, stream);
    write(0, stream, fresh_pattern(pointer, 1_KiB));
    allocator.deallocate(pointer, 1_KiB, stream);
  }
}

TEST(MissingWait, IsReportedAsARace) {
  OneBlock careless(false);
  const sim::ExpectedViolations violations;
  pass_block_between_streams(careless);
  EXPECT_THAT(violations.seen(), ::testing::ElementsAre(::testing::HasSubstr("race")));
}

TEST(MissingWait, FailsTheTestThatMeetsIt) {
  OneBlock careless(false);
  EXPECT_NONFATAL_FAILURE(pass_block_between_streams(careless), "race");
}

TEST(MissingWait, IsTheOnlyThingWrongWithThatAllocator) {
  OneBlock careful(true);
  const sim::ExpectedViolations violations;
  pass_block_between_streams(careful);
  EXPECT_THAT(violations.seen(), ::testing::IsEmpty());
}

TEST(MissingWait, IsFoundByEachRandomProgramIfAFrameworksFreesAreOnlyStreamOrdered) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    const Context context = Context::create(0);
    context.set_allocator("pool:limit=96MiB");
    const sim::ExpectedViolations violations;
    RandomProgram(context, {.seed = seed, .largest_block = 24_MiB, .breaks_framework_rule = true})
        .run(1000);
    std::ignore = mismatches(0);
    EXPECT_THAT(violations.seen(), ::testing::Contains(::testing::HasSubstr("race"))) << seed;
  }
}

}  // namespace
}  // namespace quarry::test
