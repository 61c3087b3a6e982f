// Fails the k-th CUDA call, or host allocation, of a busy little life for every k.

#include <exception>
#include <functional>
#include <optional>
#include <string>

#include "harness/conformance.hpp"
#include "harness/host_heap.hpp"
#include "harness/platform.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

/// An allocator's life, in steps. A step that throws must have changed nothing, and must succeed
/// when tried again. The life itself allocates nothing on the host heap.
class Life {
 public:
  explicit Life(const Subject& subject)
      : device_(subject.device),
        is_real_memory_(subject.device.is_host() || subject.host_visible),
        spec_(subject.spec("limit=64MiB")) {}

  void on_streams() {
    begin();

    const Pattern small = take(1_KiB, *first_);
    give(take(15_MiB, *first_), *first_);
    const Pattern kept = take(1_MiB, first_->get());
    give(take(15_MiB, second_->get()), second_->get());
    give(take(30_MiB, *second_), *second_);  // Needs what the others have cached.
    give(take(1_KiB, *second_, 4_KiB), *second_);

    step([&] { second_->wait(Event(*first_)); });
    step([&] { allocator_->use_on(small.pointer, *second_); });
    check(device_, *second_, small);
    give(small, *first_);
    give(take(1_KiB, *first_), *first_);
    second_.reset();
    step([&] { allocator_->trim(); });
    use_context();
    give(kept, first_->get());
  }

  void in_a_capture() {
    begin();
    const Pattern older = take(1_KiB, *first_);
    std::optional<Capture> capture;
    step([&] { capture.emplace(*first_); });
    give(older, *first_);
    give(take(1_KiB, *first_), *first_);
    give(take(1_KiB, *first_), *first_);
    const Graph graph = capture->end();
    const Pattern canary = take(1_KiB, *second_);
    step([&] { ok(cudaGraphLaunch(instantiate(graph).get(), *first_)); });
    give(canary, *second_);
  }

  void in_a_graph_pool() {
    begin();
    std::optional<GraphPool> pool;
    step([&] { pool.emplace(allocator_); });
    std::array<Graph, 2> graphs;
    Pattern output;
    for (Graph& graph : graphs) {
      std::optional<Capture> capture;
      step([&] { capture.emplace(*first_); });
      step([&] { pool->add_capture(*first_); });
      give(take(2_MiB, *first_), *first_);
      if (&graph == &graphs.back()) output = take(1_MiB + 1_KiB, *first_);
      give(take(1_KiB, *first_), *first_);
      graph = capture->end();
    }
    for (const Graph& graph : graphs) {
      step([&] { ok(cudaGraphLaunch(instantiate(graph).get(), *first_)); });
    }
    give(output, *first_);
  }

  void growing() {
    begin();
    std::optional<Context> context;
    step([&] { context = Context::create(device_, *first_); });
    step([&] { context->set_allocator(allocator_); });
    Buffer<char> buffer;
    step([&] { buffer = context->allocate<char>(5_MiB); });
    const std::uint32_t value = fresh_pattern(buffer).value;
    write(device_, *first_, touched({buffer.data(), 5_MiB, value}));
    step([&] { buffer.resize(7_MiB); });
    const Pattern neighbour = take(5_MiB, *first_, 512);
    step([&] { buffer.resize(9_MiB); });
    step([&] { buffer.resize(20_MiB); });
    check(device_, *first_, touched({buffer.data(), 5_MiB, value}));
    give(neighbour, *first_);
  }

  void expect_clean_end() {
    EXPECT_LE(errors_, 1);
    EXPECT_EQ(mismatches(device_), 0U);
    allocator_->trim();
    EXPECT_EQ(allocator_->stats().live_bytes, 0U);
    EXPECT_EQ(allocator_->stats().reserved_bytes, 0U);
  }

 private:
  template <class Action>
  void step(Action action) {
    try {
      action();
    } catch (const std::exception&) {
      ++errors_;
      action();
    }
  }

  Pattern take(std::size_t bytes, StreamRef stream, std::size_t alignment = default_alignment) {
    Pattern block;
    step([&] { block = fresh_pattern(allocator_->allocate(bytes, stream, alignment), bytes); });
    write(device_, stream, touched(block));
    return block;
  }

  void give(const Pattern& block, StreamRef stream) {
    check(device_, stream, touched(block));
    allocator_->deallocate(block.pointer, block.bytes, stream);
  }

  /// On the host, writing all of every block would take too long.
  Pattern touched(Pattern block) const {
    if (is_real_memory_) block.bytes = 1_KiB;
    return block;
  }

  void begin() {
    step([&] { allocator_ = make_allocator(device_, spec_); });
    step([&] { first_ = Stream::create(device_); });
    step([&] { second_ = Stream::create(device_); });
  }

  void use_context() {
    std::optional<Context> context;
    step([&] { context = Context::create(device_); });
    step([&] { context->set_allocator(allocator_); });
    step([&] {
      const Label label("step");
      std::ignore = context->allocate<int>(1000);
    });
  }

  Device device_;
  bool is_real_memory_;
  std::string spec_;
  std::shared_ptr<Allocator> allocator_;
  std::optional<Stream> first_;
  std::optional<Stream> second_;
  int errors_ = 0;
};

/// Lives a life for k = 1, 2, ... until `live` says that the failure no longer came.
void for_every_k(const Subject& subject, const std::function<bool(Life&, std::size_t)>& live) {
  std::size_t k = 0;
  for (bool failed = true; failed && !::testing::Test::HasFailure();) {
    SCOPED_TRACE("k = " + std::to_string(++k));
    const auto expect_no_leaks = leak_check();
    {
      Life life(subject);
      failed = live(life, k);
      life.expect_clean_end();
    }
    expect_no_leaks();
  }
  EXPECT_TRUE(k > 5 || ::testing::Test::HasFailure());
}

void fail_each_cuda_call(const Subject& subject, void (Life::*live)()) {
  for (const cudaError_t error : {cudaErrorMemoryAllocation, cudaErrorUnknown}) {
    SCOPED_TRACE(cudaGetErrorName(error));
    for_every_k(subject, [&](Life& life, std::size_t k) {
      const sim::FailingCall failing(k, error);
      (life.*live)();
      EXPECT_EQ(cudaGetLastError(), cudaSuccess) << failing.failed();
      return !failing.failed().empty();
    });
  }
}

void fail_each_host_allocation(const Subject& subject, void (Life::*live)()) {
  for_every_k(subject, [&](Life& life, std::size_t k) {
    const FailingHostAllocation failing(k);
    (life.*live)();
    return failing.failed();
  });
}

TEST_P(EveryGpuStrategy, RecoversFromAFailureOfAnyCudaCall) {
  fail_each_cuda_call(subject(), &Life::on_streams);
}

TEST_P(EveryGpuStrategy, RecoversFromAFailureOfAnyCudaCallInACapture) {
  fail_each_cuda_call(subject(), &Life::in_a_capture);
}

TEST_P(EveryStrategy, RecoversFromAFailureOfAnyHostAllocation) {
  fail_each_host_allocation(subject(), &Life::on_streams);
}

TEST_P(EveryStrategy, RecoversFromAnyFailureWhileABufferGrows) {
  if (subject().strategy != "pool") GTEST_SKIP() << "this strategy does not grow in place";
  if (!device().is_host()) fail_each_cuda_call(subject(), &Life::growing);
  fail_each_host_allocation(subject(), &Life::growing);
}

TEST_P(EveryGpuStrategy, RecoversFromAnyFailureInAGraphPool) {
  fail_each_cuda_call(subject(), &Life::in_a_graph_pool);
  fail_each_host_allocation(subject(), &Life::in_a_graph_pool);
}

TEST_P(EveryGpuStrategy, RecoversFromAFailureOfAnyHostAllocationInACapture) {
  fail_each_host_allocation(subject(), &Life::in_a_capture);
}

}  // namespace
}  // namespace quarry::test
