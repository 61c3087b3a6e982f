// What other threads can do while a strategy gives memory back, and so waits for the device.

#include <chrono>
#include <future>

#include "harness/conformance.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

using namespace std::chrono_literals;

class DuringATrim : public Conformance {
 protected:
  /// Trims, and runs `step` just before the first call that frees memory.
  void trim_around(const std::function<void()>& step) const {
    sim::around_next_call(subject().host_visible ? "cuMemFreeHost" : "cudaFree", step, [] {});
    allocator->trim();
  }
};

INSTANTIATE_TEST_SUITE_P(, DuringATrim,
                         ::testing::Values(Subject{.strategy = "pinned", .host_visible = true},
                                           Subject{.strategy = "caching"}),
                         ::testing::PrintToStringParamName());

TEST_P(DuringATrim, AnotherThreadAllocatesAndFrees) {
  give(take(4_MiB));
  std::future<void> other;
  trim_around([&] {
    other = std::async(std::launch::async, [&] { give(take(4_MiB)); });
    EXPECT_EQ(other.wait_for(10s), std::future_status::ready);
  });
  EXPECT_NO_THROW(other.get());
}

TEST_P(DuringATrim, ARequestThatNeedsTheTrimmedMemoryIsNotRefused) {
  remake("limit=4MiB");
  give(take(4_MiB));
  std::future<void> other;
  trim_around([&] {
    other = std::async(std::launch::async, [&] { give(take(4_MiB)); });
    EXPECT_EQ(other.wait_for(100ms), std::future_status::timeout);
  });
  EXPECT_NO_THROW(other.get());
}

}  // namespace
}  // namespace quarry::test
