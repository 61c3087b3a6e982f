#include <random>
#include <vector>

#include <quarry/quarry.h>
#include <quarry/raw.hpp>

#include "harness/conformance.hpp"
#include "harness/host_heap.hpp"

namespace quarry::test {
namespace {

bool suits_a_texture(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer) % 512 == 0;
}

TEST_P(EveryStrategy, AlignsBlocksForTexturesAmongOthersWithoutOverlap) {
  std::minstd_rand random(1);
  std::vector<Pattern> blocks(50);
  for (int turn = 0; turn < 400; ++turn) {
    Pattern& block = blocks[random() % blocks.size()];
    if (block.pointer != nullptr) check(device(), stream(), block);
    give(block);
    const std::size_t bytes = 4 * (1 + random() % (turn % 40 == 0 ? 2_MiB : 1_KiB));
    const std::size_t alignment = turn % 2 == 0 ? 512 : 256;
    block = fresh_pattern(allocator->allocate(bytes, stream(), alignment), bytes);
    ASSERT_TRUE(alignment == 256 || suits_a_texture(block.pointer));
    write(device(), stream(), block);
  }
  for (const Pattern& block : blocks) {
    if (block.pointer != nullptr) check(device(), stream(), block);
    give(block);
  }
}

TEST_P(EveryGpuStrategy, AlignsPitchedAndRawBlocksForTextures) {
  const Context ctx = new_context();
  std::vector<PitchedBuffer<char, 2>> images;
  std::vector<void*> raw;
  for (int i = 0; i < 4; ++i) {
    images.push_back(ctx.allocate<char>(Extent{10, 3}));
    images.push_back(images.back().clone());
    raw.insert(raw.end(), {allocate_raw(ctx, 10), allocate_raw(ctx, 10, stream())});
  }
  for (const auto& image : images) EXPECT_TRUE(suits_a_texture(image.data()));
  for (void* block : raw) EXPECT_TRUE(suits_a_texture(block) && free_raw(block));
}

TEST(TextureAlignment, CostsThePoolNoRecordAndNoPadding) {
  QUARRY_NEEDS_GPUS(1);
  const auto pool = make_allocator(0, "pool:limit=64MiB");
  const Stream stream = Stream::create(0);
  pool->deallocate(pool->allocate(64_MiB, stream, 512), 64_MiB, stream);
  pool->deallocate(pool->allocate(1_MiB, stream), 1_MiB, stream);
  std::array<void*, 10> blocks{};
  const std::size_t before = host_allocations();
  for (void*& block : blocks) block = pool->allocate(200, stream, 512);
  for (void* block : blocks) pool->deallocate(block, 200, stream);
  EXPECT_EQ(host_allocations(), before);
}

TEST(TextureAlignment, HoldsForBlocksFromC) {
  QUARRY_NEEDS_GPUS(1);
  std::array<void*, 4> blocks{};
  for (void*& block : blocks) ASSERT_EQ(quarry_allocate(0, 10, nullptr, &block), QUARRY_SUCCESS);
  for (void* block : blocks) {
    EXPECT_TRUE(suits_a_texture(block));
    quarry_free(block, nullptr);
  }
}

}  // namespace
}  // namespace quarry::test
