// The simulator's rules for captures and graphs. A real GPU must agree with each.

#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "harness/cuda.hpp"
#include "harness/eventually.hpp"
#include "harness/platform.hpp"
#include "harness/work.hpp"
#include "simulator/raw_driver.hpp"

namespace quarry::test {
namespace {

constexpr auto global = cudaStreamCaptureModeGlobal;
constexpr auto thread_local_mode = cudaStreamCaptureModeThreadLocal;
constexpr auto relaxed = cudaStreamCaptureModeRelaxed;

using Calls = std::map<std::string, std::function<void()>>;

class CudaCaptureRule : public ::testing::Test {
 protected:
  void SetUp() override {
    QUARRY_NEEDS_GPUS(1);
    ok(cudaSetDevice(0));
    stream = raw_stream();
    other = raw_stream();
    older = raw_event(other.get());
  }

  /// Whether a capture outlives `call`, made by this thread in `thread_mode`.
  bool survives(const std::function<void()>& call, cudaStreamCaptureMode thread_mode,
                cudaStreamCaptureMode capture_mode = global) {
    const Capture capture(stream.get(), capture_mode);
    ok(cudaThreadExchangeStreamCaptureMode(&thread_mode));
    call();
    ok(cudaThreadExchangeStreamCaptureMode(&thread_mode));
    return capture.valid();
  }

  std::shared_ptr<void> tolerated = tolerate_violations();
  RawStream stream;
  RawStream other;
  RawEvent older;
};

TEST_F(CudaCaptureRule, SomeCallsNeedTheRelaxedMode) {
  const RawPool pool;
  const auto trim = QUARRY_RAW(cuMemPoolTrimTo, 11020);
  const auto get = QUARRY_RAW(cuMemPoolGetAttribute, 11020);
  const auto set = QUARRY_RAW(cuMemPoolSetAttribute, 11020);
  cuuint64_t threshold = 0;
  const Calls calls{
      {"malloc and free",
       [] {
         void* pointer = nullptr;
         if (cudaMalloc(&pointer, 256) == cudaSuccess) cudaFree(pointer);
       }},
      {"query of an older event", [&] { cudaEventQuery(older.get()); }},
      {"wait for another stream", [&] { cudaStreamSynchronize(other.get()); }},
      {"trim of a pool", [&] { trim(pool.get(), 0); }},
      {"query of a pool", [&] { get(pool.get(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold); }},
      {"change of a pool", [&] { set(pool.get(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold); }},
  };
  for (const auto& [name, call] : calls) {
    EXPECT_FALSE(survives(call, global)) << name;
    EXPECT_TRUE(survives(call, relaxed)) << name;
  }
}

TEST_F(CudaCaptureRule, SomeCallsRuinItInAnyMode) {
  unsigned long long id = 0;
  const Calls calls{
      {"its stream's ID", [&] { cudaStreamGetId(stream.get(), &id); }},
      {"wait for its stream", [&] { cudaStreamSynchronize(stream.get()); }},
      {"wait for the device", [] { cudaDeviceSynchronize(); }},
      {"query of its event", [&] { cudaEventQuery(raw_event(stream.get()).get()); }},
  };
  for (const auto& [name, call] : calls) EXPECT_FALSE(survives(call, relaxed)) << name;
}

TEST_F(CudaCaptureRule, SomeCallsAreHarmless) {
  unsigned long long id = 0;
  std::size_t bytes = 0;
  const Calls calls{
      {"another stream's ID", [&] { ok(cudaStreamGetId(other.get(), &id)); }},
      {"free memory", [&] { ok(cudaMemGetInfo(&bytes, &bytes)); }},
      {"a short-lived stream", [] { raw_stream().reset(); }},
      {"an event on the legacy stream", [] { raw_event(cudaStreamLegacy).reset(); }},
      {"virtual memory", [] { const MappedTwice chunk; }},
  };
  for (const auto& [name, call] : calls) EXPECT_TRUE(survives(call, global)) << name;
}

TEST_F(CudaCaptureRule, OnlyAGlobalCaptureRestrictsOtherThreads) {
  const auto query = [&] { cudaEventQuery(older.get()); };
  const auto query_elsewhere = [&] { std::jthread(query).join(); };
  EXPECT_FALSE(survives(query_elsewhere, relaxed, global));
  EXPECT_TRUE(survives(query_elsewhere, global, thread_local_mode));
  EXPECT_FALSE(survives(query, global, thread_local_mode));
  EXPECT_TRUE(survives(query, global, relaxed));
}

TEST_F(CudaCaptureRule, CapturingABlockingStreamPutsTheLegacyStreamOutOfUse) {
  const RawStream blocking = raw_stream(cudaStreamDefault);
  const Capture capture(blocking.get(), relaxed);
  cudaStreamCaptureStatus status{};
  EXPECT_EQ(cudaStreamIsCapturing(cudaStreamLegacy, &status), cudaErrorStreamCaptureImplicit);
  EXPECT_TRUE(capture.valid());
  EXPECT_EQ(cudaEventRecord(older.get(), cudaStreamLegacy), cudaErrorStreamCaptureImplicit);
  EXPECT_FALSE(capture.valid());
}

TEST_F(CudaCaptureRule, ItCannotWaitForWorkFromOutside) {
  const Busy busy(other.get());
  const RawEvent pending = raw_event(other.get());
  const Capture capture(stream.get(), relaxed);
  EXPECT_EQ(cudaStreamWaitEvent(stream.get(), pending.get()), cudaErrorStreamCaptureIsolation);
}

TEST_F(CudaCaptureRule, AStreamThatWaitsForItsEventJoinsItAndMustBeJoinedBack) {
  const RawMemory memory = raw_memory(4);
  write(0, stream.get(), {memory.get(), 4, 1});
  ok(cudaStreamBeginCapture(stream.get(), global));
  ok(cudaStreamWaitEvent(other.get(), raw_event(stream.get()).get()));
  write(0, other.get(), {memory.get(), 4, 2});
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaErrorStreamCaptureUnjoined);
  cudaGetLastError();
}

TEST_F(CudaCaptureRule, ItTellsWhatEachStreamAndNodeDependsOn) {
  using Nodes = std::vector<CUgraphNode>;
  const auto latest_on = [](CUstream on) {
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    ok(QUARRY_RAW(cuStreamGetCaptureInfo, 12030)(on, &status, nullptr, nullptr, &nodes, &edges,
                                                 &count));
    return Nodes(nodes, nodes + count);
  };
  const RawMemory memory = raw_memory(4);
  Capture capture(stream.get());
  EXPECT_EQ(latest_on(stream.get()), Nodes());
  write(0, stream.get(), {memory.get(), 4, 1});
  const Nodes first = latest_on(stream.get());
  ASSERT_EQ(first.size(), 1U);
  ok(cudaStreamWaitEvent(other.get(), raw_event(stream.get()).get()));
  EXPECT_EQ(latest_on(other.get()), first);

  write(0, other.get(), {memory.get(), 4, 2});
  Nodes before(1);
  CUgraphEdgeData edge{};
  std::size_t count = 1;
  ok(QUARRY_RAW(cuGraphNodeGetDependencies, 12030)(latest_on(other.get()).at(0), before.data(),
                                                   &edge, &count));
  EXPECT_EQ(before, first);
  EXPECT_EQ(edge.type, CU_GRAPH_DEPENDENCY_TYPE_DEFAULT);
  ok(cudaStreamWaitEvent(stream.get(), raw_event(other.get()).get()));
  EXPECT_NE(capture.end(), nullptr);
}

TEST_F(CudaCaptureRule, CapturedWorkRunsAtEachLaunchAndNotBefore) {
  const RawMemory memory = raw_memory(4);
  const Pattern before{memory.get(), 4, 1};
  const Pattern after{memory.get(), 4, 2};
  write(0, stream.get(), before);
  Capture capture(stream.get());
  write(0, stream.get(), after);
  const Executable executable = instantiate(capture.end());
  for (int launch = 0; launch < 2; ++launch) {
    EXPECT_TRUE(holds(0, stream.get(), before));
    ok(cudaGraphLaunch(executable.get(), stream.get()));
    EXPECT_TRUE(holds(0, stream.get(), after));
    write(0, stream.get(), before);
  }
}

TEST_F(CudaCaptureRule, AUserObjectOutlivesItsGraphExecutableAndLaunches) {
  static std::atomic<bool> destroyed;
  destroyed = false;
  const RawMemory memory = raw_memory(4);
  Capture capture(stream.get());
  write(0, stream.get(), {memory.get(), 4, 1});
  Graph graph = capture.end();
  CUuserObject object = nullptr;
  ok(QUARRY_RAW(cuUserObjectCreate, 11030)(
      &object, &destroyed, [](void* flag) { *static_cast<std::atomic<bool>*>(flag) = true; }, 1,
      CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
  ok(QUARRY_RAW(cuGraphRetainUserObject, 11030)(graph.get(), object, 1, CU_GRAPH_USER_OBJECT_MOVE));
  Executable executable = instantiate(graph);
  graph.reset();
  ok(cudaGraphLaunch(executable.get(), stream.get()));
  drain(0);
  EXPECT_FALSE(destroyed);

  write(0, stream.get(), {memory.get(), 4, 1}, slowly);
  ok(cudaGraphLaunch(executable.get(), stream.get()));
  executable.reset();
  EXPECT_TRUE(!destroyed || cudaStreamQuery(stream.get()) == cudaSuccess);
  drain(0);
  EXPECT_TRUE(eventually([] { return destroyed.load(); }));
}

}  // namespace
}  // namespace quarry::test
