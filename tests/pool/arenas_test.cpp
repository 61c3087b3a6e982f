// How PyTorch, CuPy and all other users of one pool share its memory.

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <vector>

#include <quarry/detail/frameworks.hpp>
#include <quarry/quarry.hpp>

#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

Stream stream_of(detail::Framework framework) {
  return framework_stream(framework, 0, nullptr, detail::StreamLifetime::outlives_its_blocks);
}

class Arenas : public ::testing::Test {
 protected:
  /// Allocates `total` bytes in blocks of `size`, writes them, and frees them.
  void use(const Stream& stream, std::size_t total, std::size_t size) {
    std::vector<void*> blocks(total / size);
    for (void*& block : blocks) {
      block = pool->allocate(size, stream);
      write(0, stream, {block, size, 1});
      ASSERT_EQ(is_exportable(block, size), &stream == &pytorchs);
    }
    for (void* block : blocks) pool->deallocate(block, size, stream);
  }

  [[nodiscard]] static bool is_exportable(const void* block, std::size_t size) {
    const bool first = sim::is_exportable(block);
    EXPECT_EQ(sim::is_exportable(static_cast<const char*>(block) + size - 1), first);
    return first;
  }

  const Stream own = Stream::create(0);
  const Stream pytorchs = stream_of(detail::Framework::pytorch);
  const Stream cupys = stream_of(detail::Framework::cupy);
  std::shared_ptr<Allocator> pool = make_allocator(0, "pool");
};

TEST_F(Arenas, ATensorSharesNoChunkWithOtherBlocks) {
  const auto page_of = [](void* block) { return reinterpret_cast<std::uintptr_t>(block) / 2_MiB; };
  void* tensor = pool->allocate(4_KiB, pytorchs);
  void* kept = pool->allocate(4_KiB, pytorchs);
  pool->deallocate(tensor, 4_KiB, own);  // It goes back to its own arena all the same.
  sim::finish_work();
  for (const Stream& stream : {own, cupys}) {
    std::vector<void*> others(1000);
    for (void*& block : others) block = pool->allocate(4_KiB, stream);
    for (void* block : others) ASSERT_NE(page_of(block), page_of(kept));
    for (void* block : others) pool->deallocate(block, 4_KiB, stream);
  }
  pool->deallocate(kept, 4_KiB, pytorchs);
}

TEST_F(Arenas, AllButPyTorchsTradeChunksWithoutGivingThemBack) {
  pool->set_limit(256_MiB);
  for (int round = 0; round < 3; ++round) {
    for (const Stream* stream : {&own, &cupys}) use(*stream, 256_MiB, 256_MiB);
  }
  EXPECT_EQ(sim::calls("cuMemRelease"), 0U);
}

TEST_F(Arenas, EachCanHaveAllOfALimitInTurn) {
  pool->set_limit(256_MiB);
  for (const std::size_t size : {256_MiB, 1_MiB, 32_MiB, 4_MiB, 128_MiB}) {
    for (const Stream* stream : {&own, &pytorchs, &cupys, &pytorchs}) use(*stream, 256_MiB, size);
  }
  EXPECT_EQ(detail::reservation_counts(*pool).retries, 0U);
}

TEST_F(Arenas, EachCanHaveAllOfTheDeviceInTurn) {
  sim::leave_free(0, 256_MiB);
  for (const std::size_t size : {256_MiB, 1_MiB, 32_MiB, 4_MiB, 128_MiB}) {
    for (const Stream* stream : {&own, &pytorchs, &cupys, &pytorchs}) use(*stream, 256_MiB, size);
  }
}

TEST_F(Arenas, ABlockIsMadeOfItsOwnFreeChunksAndOfRoomThatTensorsLeave) {
  pool->set_limit(256_MiB);
  use(own, 128_MiB, 32_MiB);
  use(pytorchs, 128_MiB, 32_MiB);
  use(own, 256_MiB, 256_MiB);
}

TEST_F(Arenas, TensorsGetAllThatIsIdleOfTheInitialMemoryAtOnce) {
  pool = make_allocator(0, "pool:initial=1GiB");
  void* kept = pool->allocate(64_MiB, own);
  use(pytorchs, 20_MiB, 20_MiB);
  const std::size_t created = sim::calls("cuMemCreate");
  use(pytorchs, 960_MiB, 20_MiB);
  EXPECT_EQ(sim::calls("cuMemCreate"), created);
  EXPECT_EQ(pool->stats().reserved_bytes, 1_GiB);
  EXPECT_EQ(pool->stats().peak_reserved_bytes, 1_GiB);
  pool->deallocate(kept, 64_MiB, own);
}

TEST_F(Arenas, ABufferGrowsIntoRoomThatTensorsLeave) {
  pool->set_limit(256_MiB);
  const Context context = Context::create(0);
  context.set_allocator(pool);
  Buffer<char> buffer = context.allocate<char>(128_MiB);
  use(pytorchs, 128_MiB, 32_MiB);
  buffer.reserve(256_MiB);
  EXPECT_FALSE(is_exportable(buffer.data(), 256_MiB));
}

TEST_F(Arenas, MixedRequestsUnderALimitAllFitAndKeepTheirKindOfChunk) {
  struct Block {
    void* pointer;
    std::size_t size;
    const Stream* stream;
  };
  constexpr std::size_t most_live = 1_GiB;
  pool->set_limit(most_live * 3 / 2);
  std::mt19937 random(1);
  const std::array streams{&own, &pytorchs, &cupys};
  std::vector<Block> blocks;
  const auto free_any = [&] {
    std::swap(blocks[random() % blocks.size()], blocks.back());
    pool->deallocate(blocks.back().pointer, blocks.back().size, *blocks.back().stream);
    blocks.pop_back();
  };
  for (std::size_t step = 0; step < 3000; ++step) {
    // Each phase favours one of the three.
    const Stream* stream = streams.at((random() % 4 == 0 ? random() : step / 200) % 3);
    const std::size_t size = 1 + (random() % (std::size_t{1} << (16 + random() % 12)));
    while (pool->stats().live_bytes + size > most_live) free_any();
    blocks.push_back({pool->allocate(size, *stream), size, stream});
    ASSERT_EQ(is_exportable(blocks.back().pointer, size), stream == &pytorchs);
  }
  while (!blocks.empty()) free_any();
}

}  // namespace
}  // namespace quarry::test
