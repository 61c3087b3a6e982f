// Everything at once, on several threads. QUARRY_STRESS_OPERATIONS sets how many allocations and
// frees the GPU run makes, and QUARRY_STRESS_SEED picks another walk.

#include <exception>
#include <iostream>

#include <thread>
#include <vector>

#include "harness/each_device.hpp"
#include "harness/eventually.hpp"
#include "harness/platform.hpp"
#include "harness/setting.hpp"
#include "requests/stress_worker.hpp"

namespace quarry::test {
namespace {

constexpr std::uint64_t short_run = 100'000;
constexpr std::uint32_t thread_count = 4;

void run_workers(stress::Arena& arena, std::uint32_t seed) {
  std::vector<std::jthread> threads;
  threads.reserve(thread_count);
  for (std::uint32_t index = 0; index < thread_count; ++index) {
    threads.emplace_back([&arena, seed = (seed * thread_count) + index] {
      try {
        stress::Worker(arena, seed).run();
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what();
      }
    });
  }
}

class Stress : public OnEachDevice {
 protected:
  void TearDown() override { expect_no_leaks(); }

  std::function<void()> expect_no_leaks = leak_check();
};
QUARRY_RUN_ON_EACH_DEVICE(Stress);

TEST_P(Stress, CorruptsNoBlockAndEndsWithNothingReserved) {
  const auto seed = static_cast<std::uint32_t>(setting("QUARRY_STRESS_SEED", 1));
  stress::Arena arena(
      device(), device().is_host() ? short_run : setting("QUARRY_STRESS_OPERATIONS", short_run));
  run_workers(arena, seed);

  EXPECT_EQ(mismatches(device()), 0U);
  std::uint64_t operations = 0;
  for (const auto& turn : arena.turns) {
    Allocator& allocator = *turn.allocator;
    const Stats stats = allocator.stats();
    SCOPED_TRACE(allocator.spec());
    EXPECT_EQ(stats.live_bytes, 0U);
    EXPECT_EQ(stats.allocations, stats.deallocations);
    EXPECT_TRUE(eventually([&] {
      allocator.trim();
      return allocator.stats().reserved_bytes == 0;
    }));
    operations += stats.allocations + stats.deallocations;
  }
  EXPECT_EQ(operations, arena.operations);
  EXPECT_GT(arena.refusals, 0U);
  EXPECT_GT(arena.pool->stats().moved_bytes, 0U);
  std::cout << operations << " allocations and frees on " << device().to_string() << " with seed "
            << seed << ": " << arena.swaps << " swaps, " << arena.refusals << " refusals, "
            << format_size(arena.pool->stats().moved_bytes) << " moved\n";
}

}  // namespace
}  // namespace quarry::test
