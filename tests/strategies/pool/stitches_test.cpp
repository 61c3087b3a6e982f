#include "strategies/pool/stitches.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <set>

#include "strategies/pool/model.hpp"

namespace quarry::detail {
namespace {

using ::testing::ElementsAre;

constexpr std::size_t chunk = 4096;

/// Virtual memory as tables, in which the `failing`-th call that can fail does.
struct Tables {
  std::map<Pages::Address, Pages::Chunk> mappings;
  std::set<Pages::Chunk> chunks;
  std::set<Pages::Address> reservations;
  int failing = 0;
};

class FakePages final : public Pages {
 public:
  explicit FakePages(Tables& tables) : tables_(tables) {}

  [[nodiscard]] std::size_t granularity() const override { return chunk; }

  std::optional<Address> reserve_addresses(std::size_t /*bytes*/) override {
    if (fails()) return std::nullopt;
    return *tables_.reservations.insert(++serial_ << 32U).first;
  }
  void free_addresses(Address start, std::size_t /*bytes*/) noexcept override {
    EXPECT_EQ(tables_.reservations.erase(start), 1U);
  }
  std::optional<Chunk> create(std::size_t /*bytes*/) override {
    if (fails()) return std::nullopt;
    return *tables_.chunks.insert(++serial_).first;
  }
  void release(Chunk released) noexcept override { EXPECT_EQ(tables_.chunks.erase(released), 1U); }
  bool map(Address start, std::size_t /*bytes*/, Chunk mapped) override {
    return !fails() && tables_.mappings.emplace(start, mapped).second;
  }
  void unmap(Address start, std::size_t /*bytes*/) noexcept override {
    EXPECT_EQ(tables_.mappings.erase(start), 1U);
  }
  bool open_to(Device /*user*/, Address /*start*/, std::size_t /*bytes*/) override {
    return !fails();
  }

 private:
  bool fails() { return --tables_.failing == 0; }

  Tables& tables_;
  std::uint64_t serial_ = 0;
};

class StitchesTest : public ::testing::Test {
 protected:
  void TearDown() override {
    pages.reset();
    EXPECT_TRUE(tables.mappings.empty() && tables.chunks.empty() && tables.reservations.empty());
  }

  [[nodiscard]] Range at(std::size_t first, std::size_t count) const {
    return {pages->home().start + first * chunk, count * chunk};
  }

  /// Eight backed chunks, of which 1, 2, 4, 5 and 6 are free.
  void scatter() {
    ASSERT_TRUE(pages->back(at(0, 8)));
    free.put(at(1, 2));
    free.put(at(4, 3));
  }

  Tables tables;
  NodeStore store;
  std::unique_ptr<PageMap> pages =
      std::make_unique<PageMap>(std::make_unique<FakePages>(tables), 0, 64 * chunk, chunk, store);
  Stitches stitches{*pages};
  FreeSet free{store};
};

TEST_F(StitchesTest, GrowthExtendsTheHoleAtTheEdge) {
  ASSERT_TRUE(pages->back(at(0, 4)));
  free.put(at(2, 2));
  EXPECT_EQ(pages->site_for(5 * chunk, free), at(4, 3));
  EXPECT_TRUE(pages->site_for(63 * chunk, free).empty());
}

TEST_F(StitchesTest, GrowthPrefersAGapThatJoinsTwoHoles) {
  ASSERT_TRUE(pages->back(at(0, 8)));
  pages->release(at(3, 1));
  free.put(at(1, 2));
  free.put(at(4, 2));
  EXPECT_EQ(pages->site_for(5 * chunk, free), at(3, 1));
}

TEST_F(StitchesTest, GrowthThatFailsAtAnyStepLeavesNothing) {
  int step = 1;
  for (; tables.failing = step, !pages->back(at(0, 3)); ++step) {
    EXPECT_TRUE(tables.mappings.empty() && tables.chunks.empty());
  }
  EXPECT_EQ(step, 8);
  EXPECT_EQ(pages->backed_bytes(), 3 * chunk);
}

TEST_F(StitchesTest, AStitchLiesOnFreeChunksAndLeavesTheRestOfTheLast) {
  scatter();
  EXPECT_EQ(stitches.material_in(free), 5 * chunk);
  const std::uintptr_t start = stitches.make(4 * chunk + 256, free);
  ASSERT_NE(start, 0U);
  std::size_t offset = 0;
  for (const std::size_t home : {4, 5, 6, 1, 2}) {
    EXPECT_EQ(tables.mappings.at(start + offset), tables.mappings.at(at(home, 1).start));
    offset += chunk;
  }
  EXPECT_THAT(free.ranges(), ElementsAre(Range{at(2, 1).start + 256, chunk - 256}));

  stitches.put({start, 4 * chunk + 256}, free);
  EXPECT_THAT(free.ranges(), ElementsAre(at(1, 2), at(4, 3)));
}

TEST_F(StitchesTest, AStitchIsReusedOnlyWhileItsChunksAreFree) {
  scatter();
  const std::uintptr_t start = stitches.make(5 * chunk, free);
  EXPECT_EQ(stitches.reuse(chunk, free), 0U);
  stitches.put({start, 5 * chunk}, free);

  free.carve({at(2, 1).start + 512, 256});
  free.put(at(7, 1));
  EXPECT_EQ(stitches.reuse(5 * chunk, free), 0U);
  EXPECT_EQ(stitches.reuse(4 * chunk + 512, free), start);
}

TEST_F(StitchesTest, AStitchThatFailsAtAnyStepLeavesNothing) {
  scatter();
  int step = 1;
  for (; tables.failing = step, stitches.make(4 * chunk, free) == 0; ++step) {
    EXPECT_EQ(tables.mappings.size(), 8U);
    EXPECT_EQ(tables.reservations.size(), 1U);
    EXPECT_EQ(free.bytes(), 5 * chunk);
  }
  EXPECT_EQ(step, 7);
}

TEST_F(StitchesTest, OnlyIdleStitchesAreDropped) {
  scatter();
  const std::uintptr_t start = stitches.make(4 * chunk, free);
  stitches.unmap_unused();
  EXPECT_EQ(tables.mappings.size(), 12U);
  stitches.put({start, 4 * chunk}, free);
  EXPECT_EQ(stitches.idle_bytes(), 4 * chunk);
  stitches.unmap_unused();
  EXPECT_EQ(tables.mappings.size(), 8U);
}

}  // namespace
}  // namespace quarry::detail
