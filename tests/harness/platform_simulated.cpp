#include <gtest/gtest.h>

#include <array>
#include <atomic>

#include <quarry/context.hpp>
#include <quarry/detail/cleanup.hpp>
#include <quarry/staging.hpp>

#include "harness/platform.hpp"
#include "simulator/raw_driver.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

std::array<std::atomic<std::uint64_t>, sim::device_count> mismatch_counts{};

/// Gives back what the process keeps on purpose: snapshots of uploads, and the default pool's
/// cache. What was to end later, also in an earlier test, ends first.
void drop_caches() {
  sim::finish_work();
  detail::finish_cleanup();
  set_staging_options(staging_options());
  const Context context = Context::create(0);
  std::ignore = context.allocate<char>(1);  // Its addresses stay reserved from now on.
  context.allocator()->trim();
}

}  // namespace

bool simulated() { return true; }

std::shared_ptr<void> tolerate_violations() { return std::make_shared<sim::ExpectedViolations>(); }

std::function<void()> leak_check() {
  drop_caches();
  return [before = sim::usage()] {
    drop_caches();
    sim::Usage after = sim::usage();
    // Quarry keeps a stream of its own on each device, from whenever it first needs one.
    if (after.streams <= sim::device_count) after.streams = before.streams;
    EXPECT_EQ(after, before);
  };
}

std::shared_ptr<void> fail_call(std::size_t k, cudaError_t error) {
  return std::make_shared<sim::FailingCall>(k, error);
}

std::shared_ptr<void> crowd_device(std::size_t bytes) {
  const int device = current_device();
  sim::leave_free(device, bytes);
  return {nullptr, [device](void*) { sim::leave_free(device, sim::device_bytes); }};
}

std::shared_ptr<void> enter_new_context(ContextKind kind) {
  CUcontext previous = nullptr;
  ok(QUARRY_RAW(cuCtxGetCurrent, 4000)(&previous));
  ok(QUARRY_RAW(cuCtxSetCurrent, 4000)(sim::create_context(kind == ContextKind::green)));
  return {nullptr, [previous](void*) { QUARRY_RAW(cuCtxSetCurrent, 4000)(previous); }};
}

void crash_device() { sim::set_sticky_error(current_device()); }

namespace platform {

cudaError_t launch(Action action, cudaStream_t stream, std::span<const Pattern> patterns,
                   std::chrono::microseconds delay) {
  const auto count = [&total = mismatch_counts.at(current_device())](bool intact) {
    if (!intact) total.fetch_add(1, std::memory_order_relaxed);
  };
  cudaError_t status = delay.count() == 0 ? cudaSuccess : sim::launch(stream, delay);
  for (const auto& [pointer, bytes, value] : patterns) {
    if (status != cudaSuccess) break;
    status = action == Action::write ? sim::launch_write(stream, pointer, bytes, value)
                                     : sim::launch_check(stream, pointer, bytes, value, count);
  }
  return status;
}

std::uint64_t take_mismatches() { return mismatch_counts.at(current_device()).exchange(0); }

// All simulated work is gated: it runs only once something waits for it.
std::uint32_t launch_gated(cudaStream_t stream) {
  ok(sim::launch(stream));
  return 0;
}

void open_gate(std::uint32_t /*gate*/) {}

}  // namespace platform
}  // namespace quarry::test
