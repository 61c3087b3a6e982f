// What the pool does beyond the conformance suite, on the host device and on a GPU.

#include <gtest/gtest.h>

#include <random>
#include <thread>
#include <vector>

#include <quarry/quarry.hpp>

#include "harness/each_device.hpp"
#include "harness/host_heap.hpp"
#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "strategies/pool/model.hpp"

namespace quarry::test {
namespace {

class Pool : public OnEachDevice {
 protected:
  void open(std::string_view spec) {
    pool = make_allocator(device(), spec);
    stream = Stream::create(device());
  }

  Pattern take(std::size_t bytes) {
    const Pattern block{pool->allocate(bytes, *stream), bytes, ++serial_ * 0x01010101U};
    write(device(), *stream, block);
    return block;
  }

  void give(const Pattern& block) {
    check(device(), *stream, block);
    pool->deallocate(block.pointer, block.bytes, *stream);
  }

  /// Fills 128 MiB with blocks of 16, and frees every other one.
  std::vector<Pattern> checkerboard() {
    std::vector<Pattern> kept(4);
    std::vector<Pattern> freed(4);
    for (std::size_t index = 0; index < 4; ++index) {
      freed[index] = take(16_MiB);
      kept[index] = take(16_MiB);
    }
    for (const Pattern& block : freed) give(block);
    return kept;
  }

  void finish(const std::vector<Pattern>& blocks) {
    for (const Pattern& block : blocks) give(block);
    pool->trim();
    EXPECT_EQ(pool->stats().reserved_bytes, 0U);
    EXPECT_EQ(mismatches(device()), 0U);
  }

  std::shared_ptr<Allocator> pool;
  std::optional<Stream> stream;

 private:
  std::uint32_t serial_ = 0;
};

TEST_P(Pool, ServesALargeBlockFromScatteredMemoryAtItsLimit) {
  open("pool:limit=128MiB");
  std::vector<Pattern> blocks = checkerboard();
  blocks.push_back(take(64_MiB));
  EXPECT_EQ(pool->stats().moved_bytes, 64_MiB);
  EXPECT_EQ(pool->stats().peak_reserved_bytes, 128_MiB);
  EXPECT_THROW(take(1), OutOfMemory);
  finish(blocks);
}

TEST_P(Pool, MovesPagesRatherThanGrowFarPastItsPeak) {
  open("pool");
  std::vector<Pattern> blocks = checkerboard();
  blocks.push_back(take(64_MiB));
  EXPECT_EQ(pool->stats().reserved_bytes, 128_MiB);
  finish(blocks);
}

TEST_P(Pool, StaysNearItsPeakWhenManyStreamsMixSmallAndLargeBlocks) {
  struct Block {
    void* pointer = nullptr;
    std::size_t bytes = 0;
    std::size_t stream = 0;
  };
  open("pool");
  std::vector<Stream> streams;
  while (streams.size() < 32) streams.push_back(Stream::create(device()));
  std::vector<Block> blocks(10'000);
  std::mt19937_64 random(1);
  const auto free = [&](const Block& block) {
    pool->deallocate(block.pointer, block.bytes, streams[block.stream]);
  };
  for (std::size_t i = 0; i < 3 * blocks.size(); ++i) {
    Block& block = blocks[i < blocks.size() ? i : random() % blocks.size()];
    free(block);
    block.bytes = 1 + (random() % (1_MiB >> (random() % 10)));
    block.stream = random() % streams.size();
    block.pointer = pool->allocate(block.bytes, streams[block.stream]);
  }
  EXPECT_LT(pool->stats().reserved_bytes, 5 * pool->stats().peak_live_bytes / 2);
  for (const Block& block : blocks) free(block);
}

TEST_P(Pool, DoesNotRemapInASteadyLoop) {
  open("pool:limit=128MiB");
  const std::vector<Pattern> blocks = checkerboard();
  for (std::size_t round = 0; round < 8; ++round) {
    give(take(64_MiB - round * 1_MiB));
    give(take(16_MiB));
  }
  EXPECT_EQ(pool->stats().moved_bytes, 64_MiB);
  finish(blocks);
}

TEST_P(Pool, TrimsTheHolesBetweenLiveBlocksAndFillsThemAgain) {
  open("pool");
  std::vector<Pattern> blocks = checkerboard();
  pool->trim();
  EXPECT_EQ(pool->stats().reserved_bytes, 64_MiB);
  const void* last = blocks.back().pointer;
  blocks.push_back(take(16_MiB));
  EXPECT_LT(blocks.back().pointer, last);
  finish(blocks);
}

TEST_P(Pool, LeavesALiveAliasedBlockIntactThroughATrim) {
  open("pool:limit=128MiB");
  const std::vector<Pattern> kept = checkerboard();
  const Pattern aliased = take(64_MiB);
  for (const Pattern& block : kept) give(block);
  pool->trim();
  EXPECT_EQ(pool->stats().reserved_bytes, 64_MiB);
  finish({aliased});
}

TEST_P(Pool, GivesTheMemoryOfSmallBlocksToLargeOnes) {
  open("pool:limit=32MiB");
  std::vector<void*> small(32_MiB / 4_KiB);
  for (void*& pointer : small) pointer = pool->allocate(4_KiB, *stream);
  for (void* pointer : small) pool->deallocate(pointer, 4_KiB, *stream);
  finish({take(32_MiB)});
}

TEST_P(Pool, CallsNoHostAllocatorOnceWarm) {
  open("pool");
  const auto round = [&] {
    std::array<void*, 20> blocks{};
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      blocks.at(index) = pool->allocate(std::size_t{1} << index, *stream);
    }
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      pool->deallocate(blocks.at(index), std::size_t{1} << index, *stream);
    }
  };
  round();
  const std::size_t before = host_allocations();
  round();
  EXPECT_EQ(host_allocations(), before);
}

TEST_P(Pool, SharesOneStreamsWorthOfMemoryAmongStreamsThatTakeTurns) {
  open("pool");
  std::vector<Stream> streams;
  streams.reserve(8);
  while (streams.size() < 8) streams.push_back(Stream::create(device()));
  for (int round = 0; round < 30; ++round) {
    for (const Stream& turn : streams) {
      pool->deallocate(pool->allocate(256_MiB, turn), 256_MiB, turn);
      turn.synchronize();
    }
  }
  EXPECT_EQ(pool->stats().peak_reserved_bytes, 256_MiB);
}

TEST_P(Pool, TakesOverTheCacheOfAThreadThatHasFinished) {
  open("pool");
  std::jthread([&] {
    const Stream own = Stream::create(device());
    for (int round = 0; round < 1000; ++round) {
      pool->deallocate(pool->allocate(64_MiB, own), 64_MiB, own);
    }
  }).join();
  const Pattern block = take(64_MiB);
  EXPECT_EQ(pool->stats().reserved_bytes, 64_MiB);
  finish({block});
}

TEST_P(Pool, StaysNearItsPeakUnderThreadsThatChurn) {
  open("pool");
  const auto churn = [&](unsigned seed) {
    const Stream own = Stream::create(device());
    std::mt19937 random(seed);
    std::vector<std::pair<void*, std::size_t>> blocks(100);
    for (int step = 0; step < 20000; ++step) {
      auto& [pointer, bytes] = blocks[random() % blocks.size()];
      pool->deallocate(pointer, bytes, own);
      bytes = 1 + random() % (512U << (random() % 12));
      pointer = pool->allocate(bytes, own);
    }
    for (const auto& [pointer, bytes] : blocks) pool->deallocate(pointer, bytes, own);
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (unsigned seed = 0; seed < 8; ++seed) threads.emplace_back(churn, seed);
  }
  const Stats stats = pool->stats();
  EXPECT_LE(stats.peak_reserved_bytes, 2 * stats.peak_live_bytes + 64_MiB);
  finish({});
}

TEST_P(Pool, CompletesRandomWorkOnSeveralStreamsWithATenthToSpare) {
  constexpr std::size_t most_live = 4_GiB;
  open("pool:limit=" + std::to_string(most_live + most_live / 10));
  const std::array streams{*stream, Stream::create(device()), Stream::create(device())};
  std::mt19937 random(7);
  std::vector<std::pair<void*, std::size_t>> blocks;
  std::size_t live = 0;
  for (int step = 0; step < 300; ++step) {
    const Stream& turn = streams.at(random() % streams.size());
    const std::size_t bytes = 1 + random() % (1_MiB << (random() % 11));
    while (live + bytes > most_live) {
      const auto [pointer, size] = detail::pop_any(blocks, random);
      pool->deallocate(pointer, size, turn);
      live -= size;
    }
    blocks.emplace_back(pool->allocate(bytes, turn), bytes);
    live += bytes;
  }
  EXPECT_GT(pool->stats().moved_bytes, 0U);
  for (const auto& [pointer, bytes] : blocks) pool->deallocate(pointer, bytes, *stream);
  finish({});
}

QUARRY_RUN_ON_EACH_DEVICE(Pool);

}  // namespace
}  // namespace quarry::test
