// What the pool does beyond the conformance suite, on the host device and on a GPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <random>
#include <thread>
#include <vector>

#include <quarry/detail/frameworks.hpp>
#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "harness/each_device.hpp"
#include "harness/host_heap.hpp"
#include "harness/platform.hpp"
#include "harness/process_memory.hpp"
#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "pool/model.hpp"
#include "pool/service.hpp"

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

TEST_P(Pool, MapsOnlyWhatAHoleLacksWhenRequestsNeverRepeat) {
  Service service(device());
  service.warm_up();
  const std::size_t before = service.moved_bytes();
  std::size_t needed_mapping = 0;  // The bytes of the requests that did.
  for (int step = 0; step < 400; ++step) {
    const std::size_t moved = service.moved_bytes();
    const std::size_t bytes = service.request();
    if (service.moved_bytes() != moved) needed_mapping += bytes;
    if (step % 8 == 0) service.stream.synchronize();
  }
  EXPECT_LT(service.moved_bytes() - before, needed_mapping * 2 / 3);
  service.free_all();
  pool = service.pool;
  finish({});
}

TEST_P(Pool, MovesAFewFreeChunksToAHugeBlockAndMapsTheRestOnce) {
  open("pool");
  const std::vector<Pattern> kept = checkerboard();
  void* huge = pool->allocate(576_MiB, *stream);
  EXPECT_EQ(pool->stats().reserved_bytes, 576_MiB + 64_MiB);
  EXPECT_EQ(pool->stats().moved_bytes, 64_MiB);
  pool->deallocate(huge, 576_MiB, *stream);
  finish(kept);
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

TEST_P(Pool, ServesALargeBlockAfterSmallResultsOutliveTheirTemporaries) {
  open("pool:limit=1GiB");
  std::vector<void*> temporaries;
  std::vector<Pattern> results;
  while (results.size() < 155) {
    temporaries.push_back(pool->allocate(6_MiB, *stream));
    results.push_back(take(300_KiB));
  }
  for (void* pointer : temporaries) pool->deallocate(pointer, 6_MiB, *stream);
  pool->deallocate(pool->allocate(900_MiB, *stream), 900_MiB, *stream);
  finish(results);
}

TEST_P(Pool, MakesOneBlockOfHundredsOfChunksThatOtherStreamsFreed) {
  open("pool");
  const std::array others{Stream::create(device()), Stream::create(device())};
  std::vector<void*> blocks(800);
  for (void*& pointer : blocks) pointer = pool->allocate(4_MiB, *stream);
  for (std::size_t index = 0; index < blocks.size(); index += 2) {
    pool->deallocate(blocks[index], 4_MiB, others.at(index / 2 % 2));
  }
  drain(device());
  const std::size_t reserved = pool->stats().reserved_bytes;
  pool->set_limit(reserved);
  void* large = pool->allocate(1600_MiB, *stream);
  EXPECT_EQ(pool->stats().moved_bytes, 1600_MiB);
  pool->deallocate(large, 1600_MiB, *stream);
  for (std::size_t index = 1; index < blocks.size(); index += 2) {
    pool->deallocate(blocks[index], 4_MiB, *stream);
  }
  finish({});
}

TEST_P(Pool, SaysWhatPinsItsMemoryWhenItRefusesWithEnoughFree) {
  open("pool:limit=64MiB");
  std::vector<void*> blocks(64_MiB / 32_KiB);
  for (void*& pointer : blocks) pointer = pool->allocate(32_KiB, *stream);
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    if (index % 4 != 0) pool->deallocate(std::exchange(blocks[index], nullptr), 32_KiB, *stream);
  }
  EXPECT_THAT([&] { take(16_MiB); },
              ::testing::ThrowsMessage<OutOfMemory>(::testing::HasSubstr(
                  "in chunks that live blocks pin: blocks of up to 1.00 MiB pin 64.00 MiB")));
  for (void* pointer : blocks) pool->deallocate(pointer, 32_KiB, *stream);
  finish({});
}

TEST_P(Pool, ReservesAddressesInProportionToItsLimit) {
  const Stream own = Stream::create(device());
  const std::size_t before = process_memory().addresses;
  std::vector<std::shared_ptr<Allocator>> pools(100);
  for (auto& each : pools) {
    each = make_allocator(device(), "pool:limit=16MiB");
    each->deallocate(each->allocate(4_KiB, own), 4_KiB, own);
  }
  EXPECT_LT(process_memory().addresses - before, pools.size() * 256_MiB);
}

QUARRY_RUN_ON_EACH_DEVICE(Pool);

TEST(HostPool, WorksInAProcessThatMayHaveFewAddresses) {
  in_child([] {
    const rlim_t allowed = process_memory().addresses + 1_GiB;
    const rlimit limit{allowed, allowed};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
    const Context context = Context::create(Device::host());
    std::vector<Buffer<std::byte>> buffers;
    while (buffers.size() < 4) buffers.push_back(context.allocate<std::byte>(100_MiB));
    EXPECT_THAT([&] { std::ignore = context.allocate<std::byte>(2_GiB); },
                ::testing::ThrowsMessage<OutOfMemory>(::testing::HasSubstr("ulimit -v")));
  });
}

TEST(HostPool, ServesEverLargerBlocksAndLeavesTheProgramItsAddresses) {
  in_child([] {
    // Most of the allowance is taken already, as it is in a program that has started CUDA.
    ASSERT_NE(mmap(nullptr, 64_GiB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MAP_FAILED);
    const std::size_t before = process_memory().addresses;
    const rlimit limit{before + 4_GiB, RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
    const auto pool = make_allocator(Device::host(), "pool");
    for (std::size_t bytes = 300_MiB; bytes < 400_MiB; bytes += 4_MiB) {
      pool->deallocate(pool->allocate(bytes, nullptr), bytes, nullptr);
      pool->trim();
    }
    EXPECT_LT(process_memory().addresses, before + 1_GiB);
  });
}

TEST(HostPool, GrowsByWhatALargeBlockLacksWithoutEmptyingItself) {
  const auto pool = make_allocator(Device::host(), "pool");
  void* first = pool->allocate(128_MiB, nullptr);
  void* between = pool->allocate(32_MiB, nullptr);
  pool->deallocate(pool->allocate(128_MiB, nullptr), 128_MiB, nullptr);
  pool->deallocate(first, 128_MiB, nullptr);
  pool->deallocate(pool->allocate(1_GiB, nullptr), 1_GiB, nullptr);
  EXPECT_EQ(detail::reservation_counts(*pool).retries, 0U);
  EXPECT_EQ(pool->stats().reserved_bytes, 1_GiB + 32_MiB);
  pool->deallocate(between, 32_MiB, nullptr);
}

TEST_P(Pool, WastesNoMoreAfterARefusal) {
  if (device().is_host()) GTEST_SKIP() << "the host's memory cannot be made short";
  open("pool");
  {
    const auto crowd = crowd_device(64_MiB);
    EXPECT_THROW(take(1_GiB), OutOfMemory);
  }
  std::vector<Pattern> blocks = checkerboard();
  blocks.push_back(take(64_MiB));
  EXPECT_EQ(pool->stats().reserved_bytes, 128_MiB);
  finish(blocks);
}

TEST_P(Pool, TrimsWhileAnotherThreadFreesAliasedBlocks) {
  open("pool:limit=128MiB");
  const std::vector<Pattern> kept = checkerboard();
  {
    const std::jthread trimmer([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) pool->trim();
    });
    const Stream other = Stream::create(device());
    for (int round = 0; round < 200; ++round) {
      pool->deallocate(pool->allocate(48_MiB, *stream), 48_MiB, *stream);
      pool->deallocate(pool->allocate(1_KiB, other), 1_KiB, other);
    }
  }
  finish(kept);
}

TEST(HostPool, ReusesItsRecordsOfFreeRangesWhenStreamsTakeTurnsAtBursts) {
  const auto pool = make_allocator(Device::host(), "pool");
  std::vector<void*> blocks(50'000);
  std::vector<Stream> streams;
  std::size_t resident = 0;
  while (streams.size() < 40) {
    const Stream& turn = streams.emplace_back(Stream::create(Device::host()));
    for (void*& pointer : blocks) pointer = pool->allocate(512, turn);
    for (const std::size_t first : {0, 1}) {
      for (std::size_t index = first; index < blocks.size(); index += 2) {
        pool->deallocate(blocks[index], 512, turn);
      }
    }
    if (streams.size() == 4) resident = process_memory().resident;
  }
  // Each burst needs 3 MiB of records.
  EXPECT_LT(process_memory().resident, resident + 16_MiB);
  EXPECT_LE(pool->stats().peak_reserved_bytes, 2 * pool->stats().peak_live_bytes + 32_MiB);
}

}  // namespace
}  // namespace quarry::test
