#include "strategies/pool/heap.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "harness/sizes.hpp"
#include "strategies/pool/model.hpp"

namespace quarry::detail {
namespace {

using test::operator""_MiB;

constexpr std::uintptr_t base = ModelHeap::base;

class HeapTest : public ::testing::Test {
 protected:
  NodeStore store;
  Heap source{store};
  Heap heap{store};
};

TEST_F(HeapTest, KeepsSmallBlocksOutOfLargeHoles) {
  heap.large().put({base, 100_MiB});
  const std::uintptr_t first = heap.draw(heap, 256);
  const std::uintptr_t large = heap.take(50_MiB);
  EXPECT_EQ(heap.take(256), first + 256);
  heap.put({large, 50_MiB});
  EXPECT_NE(heap.take(100_MiB - Heap::run), 0U);
}

TEST_F(HeapTest, DrawsARunWithALargeBlockThatIsShorter) {
  source.large().put({base, 100_MiB});
  EXPECT_EQ(heap.draw(source, 30_MiB), base);
  EXPECT_TRUE(heap.empty());
  EXPECT_EQ(heap.draw(source, 3_MiB), base + 30_MiB);
  EXPECT_EQ(heap.bytes(), Heap::run - 3_MiB);
  EXPECT_EQ(source.bytes(), 70_MiB - Heap::run);
}

TEST_F(HeapTest, StartsADrawnBlockInItsOwnHoleThatLeadsUpToIt) {
  heap.put({base, 2_MiB});
  source.large().put({base + 2_MiB, 20_MiB});
  EXPECT_EQ(heap.draw(source, 15_MiB), base);
  EXPECT_TRUE(heap.empty());
  EXPECT_THAT(source.large().ranges(), ::testing::ElementsAre(Range{base + 15_MiB, 7_MiB}));
}

TEST_F(HeapTest, KeepsTheGapsBetweenSmallBlocksWhenItGivesUpItsSpareMemory) {
  heap.put({base, 512});
  EXPECT_FALSE(heap.has_spare());
  heap.put({base + 1_MiB, 4_MiB});
  ASSERT_TRUE(heap.has_spare());
  heap.move_spare_to(source);
  EXPECT_EQ(heap.bytes(), 512U);
  EXPECT_EQ(source.bytes(), 4_MiB);
}

class RandomHeaps : public ::testing::TestWithParam<unsigned> {};

TEST_P(RandomHeaps, NeverHandOutAByteTwiceNorLoseOne) {
  constexpr std::size_t bytes = 64_MiB;
  std::mt19937 random(GetParam());
  NodeStore store;
  std::array<Heap, 3> heaps{Heap(store), Heap(store), Heap(store)};
  ModelHeap model(bytes);
  heaps[0].large().put({base, bytes});
  ASSERT_TRUE(model.flip({base, bytes}, true));

  std::vector<Range> live;
  std::size_t live_bytes = 0;
  for (int step = 0; step < 20000; ++step) {
    Heap& heap = heaps.at(random() % 3);
    Heap& other = heaps.at(random() % 3);
    const auto choice = random() % 100;
    if (choice < 2 && &heap != &other) {
      choice == 0 ? heap.move_all_to(other) : heap.move_spare_to(other);
    } else if (choice < 50 && !live.empty()) {
      const Range block = pop_any(live, random);
      heap.put(block);
      live_bytes -= block.size;
      ASSERT_TRUE(model.flip(block, true));
    } else {
      const std::size_t size = granule * (1 + random() % (2U << (random() % 13)));
      std::uintptr_t start = heap.take(size);
      if (start == 0) start = heap.draw(other, size);
      if (start == 0) continue;
      live_bytes += size;
      ASSERT_TRUE(model.flip(live.emplace_back(Range{start, size}), false));
    }
    ASSERT_EQ(heaps[0].bytes() + heaps[1].bytes() + heaps[2].bytes(), bytes - live_bytes);
  }

  for (const Range block : live) heaps[1].put(block);
  EXPECT_TRUE(std::ranges::all_of(heaps, &Heap::valid));
  heaps[1].move_all_to(heaps[0]);
  heaps[2].move_all_to(heaps[0]);
  heaps[0].merge();
  EXPECT_THAT(heaps[0].large().ranges(), ::testing::ElementsAre(Range{base, bytes}));
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomHeaps, ::testing::Range(1U, 7U));

}  // namespace
}  // namespace quarry::detail
