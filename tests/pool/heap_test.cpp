#include "pool/placement/heap.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "pool/model.hpp"

namespace quarry::detail {
namespace {

using ::testing::ElementsAre;

constexpr std::uintptr_t base = ModelHeap::base;
constexpr std::size_t page = 2 * mib;

constexpr Range pages(std::size_t first, std::size_t count) {
  return {base + first * page, count * page};
}

class Placement : public ::testing::Test {
 protected:
  Placement() { addresses.add_region(pages(0, 65)); }

  /// Backs `range`, which starts where an unbacked gap does, with chunks of one page.
  Range back(Range range, unsigned size_class) {
    Chunks chunks;
    for (auto start = range.start; start != range.end(); start += page) chunks[start] = {page, 0};
    addresses.add_chunks(chunks, {.whole_gap_start = range.start}, range, size_class);
    return range;
  }

  [[nodiscard]] AddressMap::Site site_for(std::size_t size) {
    return addresses.site_for(size, heap.of_class(2), 0, {});
  }

  NodeStore store;
  AddressMap addresses{page, store};
  Heap heap{addresses, store};
  Heap other{addresses, store};
};

TEST_F(Placement, GrowsOnlyByWhatTheHoleAtTheEdgeLacks) {
  back(pages(0, 4), 2);
  heap.of_class(2).put(pages(2, 2));
  const AddressMap::Site site = site_for(5 * page);
  EXPECT_EQ(site.gap.start, pages(4, 0).start);
  EXPECT_EQ(site.missing, 3 * page);
  EXPECT_TRUE(site_for(63 * page).gap.empty());
}

TEST_F(Placement, PrefersToGrowInAGapThatJoinsTwoHoles) {
  back(pages(0, 8), 2);
  Chunks removed;
  addresses.remove_chunks(pages(3, 1), removed);
  heap.of_class(2).put(pages(1, 2));
  heap.of_class(2).put(pages(4, 2));
  const AddressMap::Site site = site_for(5 * page);
  EXPECT_EQ(site.gap, pages(3, 1));
  EXPECT_EQ(site.left + site.missing + site.right, 5 * page);
}

TEST_F(Placement, CountsOnlyTheChunksThatARangeHoldsWhole) {
  back(pages(0, 8), 2);
  EXPECT_EQ(addresses.whole_chunks({base + 256, 4 * page}), pages(1, 3));
  EXPECT_TRUE(addresses.whole_chunks({base + 256, page}).empty());
}

TEST_F(Placement, KeepsSmallBlocksOutOfTheChunksOfLargeOnes) {
  heap.of_class(2).put(back(pages(0, 8), 2));
  EXPECT_EQ(heap.take(256), 0U);
  heap.convert_chunks(0, 256);
  EXPECT_EQ(heap.take(256), base);
  EXPECT_EQ(addresses.class_at(base), 0U);
  EXPECT_THAT(heap.of_class(2).ranges(), ElementsAre(pages(1, 7)));
}

TEST_F(Placement, KeepsTheGapsBetweenSmallBlocksWhenItGivesUpItsChunks) {
  back(pages(0, 4), 0);
  heap.of_class(0).put({base, 512});
  EXPECT_FALSE(heap.has_more_than_gaps());
  heap.of_class(0).put(pages(1, 2));
  EXPECT_EQ(heap.move_without_gaps(other), 1U);
  EXPECT_THAT(heap.of_class(0).ranges(), ElementsAre(Range{base, 512}));
  EXPECT_THAT(other.large_ranges(), ElementsAre(pages(1, 2)));
}

class RandomHeaps : public Placement, public ::testing::WithParamInterface<unsigned> {};

TEST_P(RandomHeaps, NeverHandOutAByteTwiceNorLoseOne) {
  const Range all = back(pages(0, 32), 2);
  std::mt19937 random(GetParam());
  Heap third(addresses, store);
  const std::array heaps{&heap, &other, &third};
  ModelHeap model(all.size);
  heap.of_class(2).put(all);
  ASSERT_TRUE(model.flip(all, true));

  std::vector<Range> live;
  for (int step = 0; step < 20000; ++step) {
    Heap& source = *heaps.at(random() % 3);
    Heap& target = *heaps.at(random() % 3);
    const auto choice = random() % 100;
    if (choice < 2 && &source != &target) {
      source.empty_stacks();
      choice == 0 ? source.move_all_to(target) : source.move_without_gaps(target);
    } else if (choice < 50 && !live.empty()) {
      const Range block = pop_any(live, random);
      ASSERT_TRUE(source.put_block(block));
      ASSERT_TRUE(model.flip(block, true));
    } else {
      const std::size_t size = granule * (1 + random() % (2U << (random() % 15)));
      const std::uintptr_t start = source.take(size);
      if (start == 0) source.convert_chunks(policy.class_of(size), size);
      if (start == 0) continue;
      ASSERT_EQ(addresses.class_at(start + size - 1), policy.class_of(size));
      ASSERT_TRUE(model.flip(live.emplace_back(Range{start, size}), false));
    }
  }

  for (const Range block : live) ASSERT_TRUE(other.put_block(block));
  Heap joined(addresses, store);
  for (Heap* each : heaps) {
    each->empty_stacks();
    EXPECT_TRUE(each->valid());
    each->move_all_to(joined);
  }
  std::uintptr_t next = all.start;
  for (const Range range : joined.large_ranges()) {
    EXPECT_EQ(std::exchange(next, range.end()), range.start);
  }
  EXPECT_EQ(next, all.end());
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomHeaps, ::testing::Range(1U, 7U));

}  // namespace
}  // namespace quarry::detail
