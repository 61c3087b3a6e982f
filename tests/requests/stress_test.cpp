// Everything at once, on several threads: growing buffers, graphs, budgets, swaps, trims and many
// refusals. QUARRY_STRESS_OPERATIONS sets how many allocations and frees the GPU run makes, and
// QUARRY_STRESS_SEED picks another walk.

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

bool trims_to_nothing(Allocator& allocator) {
  return eventually([&] {
    allocator.trim();
    return allocator.stats().reserved_bytes == 0;
  });
}

/// Returns how many allocations and frees the allocator has seen.
std::uint64_t expect_empty(Allocator& allocator) {
  SCOPED_TRACE(allocator.spec());
  const Stats stats = allocator.stats();
  EXPECT_EQ(stats.live_bytes, 0U);
  EXPECT_EQ(stats.allocations, stats.deallocations);
  EXPECT_TRUE(trims_to_nothing(allocator));
  return stats.allocations + stats.deallocations;
}

TEST_P(Stress, CorruptsNoBlockAndEndsWithNothingReserved) {
  const auto seed = static_cast<std::uint32_t>(setting("QUARRY_STRESS_SEED", 1));
  stress::Arena arena(
      device(), device().is_host() ? short_run : setting("QUARRY_STRESS_OPERATIONS", short_run));
  run_workers(arena, seed);

  EXPECT_EQ(mismatches(device()), 0U);
  EXPECT_TRUE(trims_to_nothing(*arena.budget));  // Until then it counts what graphs have held.
  for (const auto& allocator : arena.for_growth) expect_empty(*allocator);
  std::uint64_t operations = 0;
  for (const auto& turn : arena.turns) operations += expect_empty(*turn.allocator);
  EXPECT_EQ(operations, arena.operations.get());

  // The walk must have gone everywhere that it is meant to.
  const std::uint64_t requests = arena.requests.get();
  const std::uint64_t by_strategies = arena.refused_by_strategies.get();
  const std::uint64_t refusals = by_strategies + arena.refused_by_budgets.get();
  EXPECT_GE(20 * refusals, requests);
  EXPECT_GE(100 * by_strategies, requests);
  EXPECT_GT(arena.swaps.get(), arena.turns.size());
  EXPECT_GT(arena.trims.get(), 0U);
  EXPECT_GT(arena.resizes.get(), 0U);
  EXPECT_EQ(arena.graph_launches.get() == 0, device().is_host());
  EXPECT_EQ(arena.graph_pools.get() == 0, device().is_host());
  EXPECT_GT(arena.pool->stats().moved_bytes, 0U);
  std::cout << operations << " allocations and frees on " << device().to_string() << " with seed "
            << seed << ": " << refusals << " of " << requests << " requests refused, "
            << by_strategies << " of them by strategies; " << arena.swaps.get() << " swaps, "
            << arena.trims.get() << " trims, " << arena.resizes.get() << " resizes, "
            << arena.graph_launches.get() << " graph launches, "
            << format_size(arena.pool->stats().moved_bytes) << " moved\n";
}

}  // namespace
}  // namespace quarry::test
