// What a shortage waits for, and what other threads find meanwhile.

#include <chrono>
#include <future>

#include <quarry/detail/frameworks.hpp>

#include "harness/conformance.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

using namespace std::chrono_literals;

class Shortage : public ::testing::Test {
 protected:
  static Stream pytorchs(const Stream& stream) {
    return framework_stream(detail::Framework::pytorch, 0, stream,
                            detail::StreamLifetime::outlives_its_blocks);
  }

  void use(std::size_t bytes, const Stream& stream) const {
    allocator->deallocate(allocator->allocate(bytes, stream), bytes, stream);
  }

  /// Makes an allocator, and has it make the first wait for the device, which takes other calls.
  void make(const char* spec) {
    allocator = make_allocator(0, spec);
    use(1_KiB, first);
    allocator->trim();
  }

  /// Has two threads ask for memory. The second asks while the first is in `waiting_call`.
  void expect_both_served(const char* waiting_call) const {
    std::future<void> other;
    const auto ask_meanwhile = [&] {
      other = std::async(std::launch::async, [&] { use(1_MiB, second); });
      other.wait_for(50ms);
    };
    sim::around_next_call(waiting_call, ask_meanwhile, [] {});
    use(1_MiB, second);
    EXPECT_NO_THROW(other.get());
    allocator->trim();
  }

  const std::array<Stream, 3> streams{Stream::create(0), Stream::create(0), Stream::create(0)};
  const Stream first = pytorchs(streams[0]);
  const Stream second = pytorchs(streams[1]);
  const Stream bystander = streams[2];
  std::shared_ptr<Allocator> allocator;
};

TEST_F(Shortage, RefusesNoThreadTheFrameworksMemoryThatAnotherIsWaitingFor) {
  for (const char* spec : {"pool:limit=64MiB", "async:limit=64MiB", "caching:limit=64MiB"}) {
    SCOPED_TRACE(spec);
    make(spec);
    use(64_MiB, first);
    expect_both_served("cuMemAlloc");
  }
}

TEST_F(Shortage, RefusesNoThreadTheRecordedBlockThatAnotherIsWaitingFor) {
  make("pool:limit=64MiB");
  void* block = allocator->allocate(64_MiB, first);
  const Busy busy(bystander);
  allocator->use_on(block, bystander);
  allocator->deallocate(block, 64_MiB, first);
  expect_both_served("cuEventSynchronize");
}

TEST_F(Shortage, ATrimGivesItsMemoryBackAlthoughAnotherBeginsDuringItsWait) {
  make("pool");
  void* small = allocator->allocate(2_MiB, first);
  use(1_GiB, first);
  std::promise<void> has_begun;
  std::promise<void> may_go_on;
  std::future<void> other;
  const auto trim_slowly = [&] {
    allocator->deallocate(small, 2_MiB, first);
    const auto pause = [&] {
      has_begun.set_value();
      may_go_on.get_future().wait();
    };
    sim::around_next_call("cuMemAlloc", pause, [] {});
    allocator->trim();
  };
  const auto begin_other = [&] {
    other = std::async(std::launch::async, trim_slowly);
    has_begun.get_future().wait();
  };
  sim::around_next_call("cuMemFree", begin_other, [] {});
  allocator->trim();
  EXPECT_EQ(allocator->stats().reserved_bytes, 0U);
  may_go_on.set_value();
}

TEST_F(Shortage, ARefusalWaitsForTheDeviceOnlyAFewTimes) {
  make("pool");
  use(512_MiB, first);
  sim::leave_free(0, 100_MiB);
  const std::size_t before = sim::calls("cuMemFree");
  EXPECT_THROW(use(2_GiB, first), OutOfMemory);
  EXPECT_LE(sim::calls("cuMemFree") - before, 3U);
}

TEST_F(Shortage, NothingWaitsForSpareCapacity) {
  make("pool:limit=128MiB");
  const Context context = Context::create(0);
  context.set_allocator(allocator);
  use(116_MiB, first);
  auto buffer = context.allocate<char>(4_MiB);
  const auto more = context.allocate<char>(1);
  const Busy busy(bystander);
  buffer.append(more);
  EXPECT_TRUE(busy.still());
}

TEST_F(Shortage, NothingWaitsBeforeOneForABlockThatNoFenceCovers) {
  make("pool");
  const RawStream bare = raw_stream();
  void* older = allocator->allocate(64_MiB, bare.get());
  Capture capture(bare.get());
  allocator->deallocate(older, 64_MiB, bare.get());
  std::ignore = capture.end();
  const Busy busy(bystander);
  use(1_MiB, streams[0]);
  EXPECT_TRUE(busy.still());
  allocator->trim();
  EXPECT_EQ(allocator->stats().reserved_bytes, 0U);
}

}  // namespace
}  // namespace quarry::test
