// What only the simulator can show: the faults it reports, and the controls it offers.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <thread>

#include <quarry/strategy.hpp>

#include "harness/child.hpp"
#include "harness/cuda.hpp"
#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "simulator/raw_driver.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class SimulatorReports : public ::testing::Test {
 protected:
  sim::ExpectedViolations violations;
  RawStream a = raw_stream();
  RawStream b = raw_stream();
  RawMemory memory = raw_memory(1_KiB);
  Pattern block{memory.get(), 1_KiB, 1};
};

TEST_F(SimulatorReports, UnorderedWrites) {
  write(0, a.get(), block);
  write(0, b.get(), block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("race")));
}

TEST_F(SimulatorReports, EachKindOfWaitUnderOneOfQuarrysLocks) {
  const auto allocator = make_allocator(0, "caching");
  const RawEvent event = raw_event(a.get());
  const auto wait_in_each_way = [&] {
    ok(cudaStreamSynchronize(a.get()));
    ok(cudaEventSynchronize(event.get()));
    ok(cudaDeviceSynchronize());
    memory.reset();
  };
  // The strategy holds its mutex during this call.
  sim::around_next_call("cudaMalloc", wait_in_each_way, [] {});
  allocator->deallocate(allocator->allocate(1_KiB, a.get()), 1_KiB, a.get());
  const auto under_a_lock = HasSubstr("under one of Quarry's locks");
  EXPECT_THAT(violations.seen(),
              ElementsAre(under_a_lock, under_a_lock, under_a_lock, under_a_lock));
}

TEST_F(SimulatorReports, AWriteUnderAPendingRead) {
  check(0, a.get(), block);
  write(0, b.get(), block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("pending read")));
  EXPECT_EQ(mismatches(0), 1U);
}

TEST_F(SimulatorReports, AWaitForAnEventRecordedTooEarly) {
  const RawEvent early = raw_event(a.get());
  write(0, a.get(), block);
  ok(cudaStreamWaitEvent(b.get(), early.get()));
  write(0, b.get(), block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("race")));
}

TEST_F(SimulatorReports, ARaceBetweenTwoThreadsDefaultStreams) {
  std::jthread([&] { write(0, cudaStreamPerThread, block); }).join();
  write(0, cudaStreamPerThread, block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("race")));
}

TEST_F(SimulatorReports, ARaceWithTheStreamWhoseHandleWasReused) {
  const cudaStream_t handle = a.get();
  write(0, handle, block);
  a.reset();
  a = raw_stream();
  ASSERT_EQ(a.get(), handle);
  write(0, handle, block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("race")));
}

TEST_F(SimulatorReports, NothingForOrderedSharedOrDisjointUse) {
  const RawStream between = raw_stream();
  write(0, a.get(), block);
  ok(cudaStreamWaitEvent(between.get(), raw_event(a.get()).get()));
  ok(cudaStreamWaitEvent(b.get(), raw_event(between.get()).get()));
  check(0, a.get(), block);
  check(0, b.get(), block);
  EXPECT_EQ(mismatches(0), 0U);
  write(0, a.get(), {block.pointer, 512, 2});
  write(0, b.get(), {static_cast<char*>(block.pointer) + 512, 512, 3});
  EXPECT_THAT(violations.seen(), IsEmpty());
}

TEST_F(SimulatorReports, AnOverrunAndAUseAfterFree) {
  write(0, a.get(), {block.pointer, block.bytes + 1, 1});
  memory.reset();
  write(0, a.get(), block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("unmapped"), HasSubstr("unmapped")));
}

TEST_F(SimulatorReports, AnAccessWithoutPeerAccess) {
  write(2, cudaStreamLegacy, block);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("device 2 has no access")));
}

TEST_F(SimulatorReports, AnUnmapUnderPendingWork) {
  {
    const MappedTwice chunk;
    write(0, a.get(), {chunk.first(), 4, 1});
  }
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("cuMemUnmap: memory was taken away")));
}

TEST_F(SimulatorReports, ARaceThroughTwoMappingsOfOneChunk) {
  const MappedTwice chunk;
  write(0, a.get(), {chunk.first(), 4, 1});
  write(0, b.get(), {chunk.second(), 4, 1});
  drain(0);
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("race")));
}

TEST_F(SimulatorReports, AStreamOrderedFreeThatDoesNotFollowAUse) {
  const RawPool pool;
  const CUdeviceptr address = pool.allocate(1_KiB, a.get());
  ok(QUARRY_RAW(cuMemFreeAsync, 11020)(address, b.get()));
  EXPECT_THAT(violations.seen(), ElementsAre(HasSubstr("cuMemFreeAsync: race")));
}

template <class Owner>
auto handle_after_end(Owner&& owner) {
  const auto handle = owner.get();
  owner.reset();
  return handle;
}

TEST_F(SimulatorReports, DeadHandles) {
  const cudaEvent_t event = handle_after_end(raw_event(a.get()));
  const cudaStream_t stream = handle_after_end(raw_stream());
  EXPECT_NE(cudaEventQuery(event), cudaSuccess);
  EXPECT_NE(cudaStreamSynchronize(stream), cudaSuccess);
  EXPECT_THAT(violations.seen(),
              ElementsAre(HasSubstr("dead or unknown event"), HasSubstr("dead or unknown stream")));
}

TEST(Simulator, EndsAChildProcessAtAViolation) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const cudaStream_t dead = handle_after_end(raw_stream());
  EXPECT_DEATH(cudaStreamSynchronize(dead), "dead or unknown stream");
}

TEST(Simulator, RunsOnlyTheWorkThatIsWaitedFor) {
  const RawStream a = raw_stream();
  const RawStream b = raw_stream();
  ok(sim::launch(a.get()));
  ok(sim::launch(b.get()));
  const RawEvent first = raw_event(a.get());
  ok(sim::launch(a.get()));
  ok(cudaEventSynchronize(first.get()));
  EXPECT_EQ(cudaStreamQuery(a.get()), cudaErrorNotReady);
  ok(cudaStreamSynchronize(a.get()));
  EXPECT_EQ(cudaStreamQuery(b.get()), cudaErrorNotReady);
  sim::finish_work();
  EXPECT_EQ(cudaStreamQuery(b.get()), cudaSuccess);
}

TEST(Simulator, CapsAndCountsMemory) {
  const sim::Usage before = sim::usage();
  sim::leave_free(0, 3_MiB);
  {
    const RawMemory held = raw_memory(2_MiB);
    void* more = nullptr;
    EXPECT_EQ(cudaMalloc(&more, 2_MiB), cudaErrorMemoryAllocation);
    EXPECT_EQ(sim::usage().bytes, before.bytes + 2_MiB);
    EXPECT_EQ(sim::calls("cudaMalloc"), 2U);
  }
  EXPECT_EQ(sim::usage(), before);
}

TEST(Simulator, FailsTheChosenCallOnce) {
  const sim::FailingCall failing(2, cudaErrorUnknown);
  const RawStream stream = raw_stream();
  EXPECT_EQ(failing.failed(), "");
  EXPECT_EQ(cudaStreamQuery(stream.get()), cudaErrorUnknown);
  EXPECT_EQ(failing.failed(), "cudaStreamQuery");
  EXPECT_EQ(cudaStreamQuery(stream.get()), cudaSuccess);
}

TEST(Simulator, CanHaveNoDriver) {
  in_child([] {
    sim::remove_driver();
    int count = -1;
    EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorInsufficientDriver);
    EXPECT_EQ(count, -1);
  });
}

}  // namespace
}  // namespace quarry::test
