#include "support/address_table.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <memory>
#include <random>

#include "harness/host_heap.hpp"

namespace quarry::test {
namespace {

using detail::AddressTable;

const void* address(std::size_t number) { return reinterpret_cast<const void*>(number * 256); }

TEST(AnAddressTable, AgreesWithAMapAsItGrowsAndShrinks) {
  AddressTable<std::unique_ptr<std::size_t>> table;
  std::map<std::size_t, std::size_t> model;
  std::mt19937 random(1);
  for (std::size_t step = 0; step < 400'000; ++step) {
    const std::size_t number = random() % 30'000;
    const bool grows = step / 100'000 % 2 == 0;
    const auto* found = table.find(address(number));
    ASSERT_EQ(found != nullptr, model.contains(number));
    if (found == nullptr && grows) {
      table.add(address(number), std::make_unique<std::size_t>(model[number] = step));
    } else if (found != nullptr && (!grows || step % 4 == 0)) {
      ASSERT_EQ(**table.remove(address(number)), model.extract(number).mapped());
      ASSERT_FALSE(table.remove(address(number)));
    }
    ASSERT_EQ(table.size(), model.size());
  }
}

/// Counts its moves, and the objects that exist.
struct Counted {
  Counted() noexcept { ++alive; }
  Counted(Counted&& /*other*/) noexcept : Counted() { ++moves; }
  Counted& operator=(Counted&& /*other*/) noexcept {
    ++moves;
    return *this;
  }
  ~Counted() { --alive; }

  static inline std::size_t alive = 0;
  static inline std::size_t moves = 0;
};

TEST(AnAddressTable, MovesFewRecordsInAnyCallWhenLargeAndGivesItsMemoryBack) {
  constexpr std::size_t count = 300'000;
  constexpr std::size_t first_chunk = 16'384;  // It grows as a vector does.
  const std::ptrdiff_t host_blocks = live_host_blocks();
  AddressTable<Counted> table;
  std::size_t most_moves = 0;
  for (std::size_t step = 0; step < 2 * count; ++step) {
    Counted::moves = 0;
    if (step < count) {
      table.add(address(step), Counted());
    } else {
      ASSERT_TRUE(table.remove(address(step - count)));
    }
    if (step > first_chunk) most_moves = std::max(most_moves, Counted::moves);
  }
  EXPECT_LE(most_moves, 3U);
  EXPECT_EQ(Counted::alive, 0U);
  EXPECT_LE(live_host_blocks() - host_blocks, 2);  // The spare buckets.
}

}  // namespace
}  // namespace quarry::test
