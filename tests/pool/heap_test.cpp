#include "pool/placement/heap.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "pool/model.hpp"
#include "pool/placement/holes.hpp"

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

  /// Backs `range`, which starts where an unbacked gap does, with chunks of `chunk` bytes.
  Range back(Range range, Owner owner, std::size_t chunk = page) {
    Chunks chunks;
    for (auto start = range.start; start != range.end(); start += chunk) {
      chunks[start] = std::make_shared<Chunk>(Chunk{{start, chunk}});
    }
    addresses.add_chunks(chunks, range.start, owner);
    return range;
  }

  /// The holes of all heaps, for a block of `size_class` from `target`.
  Holes holes_for(Heap& target, unsigned size_class, Holes::Foreign foreign = {FreeSet::all, 0}) {
    Holes holes(addresses, target, size_class);
    for (Heap* each : {&heap, &other, &third}) holes.add(*each, foreign);
    holes.join();
    return holes;
  }

  [[nodiscard]] Site site_for(std::size_t size) {
    return holes_for(heap, 2).best_site(size, 0, {});
  }

  NodeStore store;
  AddressMap addresses{page, store};
  Heap heap{addresses, store, 0};
  Heap other{addresses, store, 0};
  Heap third{addresses, store, 0};
};

TEST_F(Placement, GrowsOnlyByWhatTheHoleAtTheEdgeLacks) {
  back(pages(0, 4), 2);
  heap.of_class(2).put(pages(2, 2));
  const Site site = site_for(5 * page);
  EXPECT_EQ(site.gap.start, pages(4, 0).start);
  EXPECT_EQ(site.missing, 3 * page);
  EXPECT_TRUE(site_for(63 * page).gap.empty());
}

TEST_F(Placement, PrefersToGrowInAGapThatJoinsTwoHoles) {
  back(pages(0, 8), 2);
  addresses.remove_chunk(Chunk{pages(3, 1)});
  addresses.mark_unbacked(pages(3, 1));
  heap.of_class(2).put(pages(1, 2));
  heap.of_class(2).put(pages(4, 2));
  const Site site = site_for(5 * page);
  EXPECT_EQ(site.gap, pages(3, 1));
  EXPECT_EQ(site.left.size + site.missing + site.right.size, 5 * page);
}

TEST_F(Placement, CountsOnlyTheChunksThatARangeHoldsWhole) {
  back(pages(0, 8), 2);
  EXPECT_EQ(addresses.whole_chunks({base + 256, 4 * page}), pages(1, 3));
  EXPECT_TRUE(addresses.whole_chunks({base + 256, page}).empty());
}

TEST_F(Placement, KeepsSmallBlocksOutOfTheChunksOfLargeOnes) {
  heap.of_class(2).put(back(pages(0, 8), 2));
  EXPECT_EQ(heap.take(256), 0U);
  EXPECT_EQ(holes_for(heap, 0).take_best_fit(256), base);
  EXPECT_EQ(addresses.owner_at(base), 0U);
  EXPECT_THAT(heap.of_class(0).ranges(), ElementsAre(pages(0, 1).after(256)));
  EXPECT_THAT(heap.of_class(2).ranges(), ElementsAre(pages(1, 7)));
}

TEST_F(Placement, GivesASmallBlockNoChunkThatIsTooLarge) {
  heap.of_class(2).put(back(pages(0, 8), 2, 8 * page));
  EXPECT_EQ(holes_for(heap, 0, {page, 0}).take_best_fit(256), 0U);
  heap.of_class(2).put(back(pages(8, 1), 2));
  EXPECT_EQ(holes_for(heap, 0, {page, 0}).take_best_fit(256), pages(8, 1).start);
}

TEST_F(Placement, LaysABlockAcrossHeapsAndLeavesEachTheRest) {
  back(pages(0, 8), 2);
  heap.put(pages(0, 3));
  other.put(pages(3, 5));
  EXPECT_EQ(holes_for(heap, 2).take_best_fit(6 * page), base);
  EXPECT_TRUE(heap.empty());
  EXPECT_THAT(other.of_class(2).ranges(), ElementsAre(pages(6, 2)));
}

TEST_F(Placement, TradesOnlyWholeChunksBetweenArenas) {
  Heap of_another_arena(addresses, store, 1);
  heap.put(back(pages(0, 3), 2).after(256));
  EXPECT_FALSE(of_another_arena.put_block({base, 256}));
  EXPECT_EQ(holes_for(of_another_arena, 2).take_best_fit(2 * page + 256), 0U);
  EXPECT_EQ(holes_for(of_another_arena, 2).take_best_fit(page + 256), base + page);
  EXPECT_EQ(addresses.bytes_of(of_another_arena.owner_of(2)), 2 * page);
  EXPECT_THAT(heap.of_class(2).ranges(), ElementsAre(pages(0, 1).after(256)));
  EXPECT_THAT(of_another_arena.of_class(2).ranges(), ElementsAre(pages(2, 1).after(256)));
}

TEST_F(Placement, KeepsTheGapsBetweenSmallBlocksWhenItGivesUpItsChunks) {
  back(pages(0, 4), 0);
  heap.of_class(0).put({base, 512});
  EXPECT_FALSE(heap.has_more_than_gaps());
  heap.of_class(0).put(pages(1, 2));
  EXPECT_EQ(heap.move_without_gaps(other), 1U);
  EXPECT_THAT(heap.of_class(0).ranges(), ElementsAre(Range{base, 512}));
  EXPECT_THAT(other.of_class(0).ranges(), ElementsAre(pages(1, 2)));
}

class RandomHeaps : public Placement, public ::testing::WithParamInterface<unsigned> {};

TEST_P(RandomHeaps, NeverHandOutAByteTwiceNorLoseOne) {
  const Range all = back(pages(0, 32), 2);
  std::mt19937 random(GetParam());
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
      std::uintptr_t start = source.take(size);
      if (start == 0) start = holes_for(source, addresses.class_of(size)).take_best_fit(size);
      if (start == 0) continue;
      ASSERT_EQ(addresses.owner_at(start + size - 1), addresses.class_of(size));
      ASSERT_TRUE(model.flip(live.emplace_back(Range{start, size}), false));
    }
  }

  for (const Range block : live) ASSERT_TRUE(other.put_block(block));
  Heap joined(addresses, store, 0);
  for (Heap* each : heaps) {
    each->empty_stacks();
    EXPECT_TRUE(each->valid());
    each->move_all_to(joined);
  }
  joined.move_all_to(heap);
  EXPECT_THAT(holes_for(heap, 2).all(), ElementsAre(all));
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomHeaps, ::testing::Range(1U, 7U));

}  // namespace
}  // namespace quarry::detail
