// Many threads and streams, coming and going.

#include <algorithm>
#include <semaphore>
#include <thread>
#include <vector>

#include "harness/conformance.hpp"
#include "harness/host_heap.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

TEST_P(EveryStrategy, ReusesTheMemoryOfDeadStreamsAndThreadsAndForgetsThem) {
  const bool real_gpu = !simulated() && !device().is_host();
  int lives = subject().caches ? 1'000 : 200;
  if (subject().asynchronous()) lives = real_gpu ? 2'000 : 10'000;
  const auto live_and_die = [&](int count) {
    for (int life = 0; life < count; ++life) {
      std::jthread([&] {
        const Stream own = new_stream();
        const StreamRef on = life % 3 == 2 && !device().is_host()
                                 ? StreamRef(cudaStreamPerThread)
                                 : via(both_paths.at(life % 2), own);
        const Pattern block = take(1_MiB, on);
        write(device(), on, {block.pointer, 64, block.value});
        give(block, on);
      }).join();
      if (life % 10 == 0) drain(device());
    }
  };

  live_and_die(lives / 2);
  const std::ptrdiff_t host_blocks = live_host_blocks();
  live_and_die(lives / 2);
  EXPECT_LE(stats().peak_reserved_bytes, 192_MiB);
  // One block left behind by each life would make half of `lives`.
  EXPECT_LT(live_host_blocks() - host_blocks, lives / 20);
}

TEST_P(EveryStrategy, ServesAThreadThatHasNeverCalledCuda) {
  const Stream legacy = Stream::legacy(device());
  for (const StreamRef on : {StreamRef(stream()), StreamRef(stream().get()), StreamRef(legacy),
                             StreamRef(cudaStreamLegacy)}) {
    Pattern block;
    std::jthread([&] { block = take(1_KiB, on); }).join();
    write(device(), on, block);
    check(device(), on, block);
    std::jthread([&] { give(block, on); }).join();
    std::jthread([&] { allocator->trim(); }).join();
    EXPECT_EQ(stats().reserved_bytes, 0U);
  }
}

TEST_P(EveryStrategy, DoesNotGrowWhileAProducerPassesBlocksToAConsumer) {
  constexpr int rounds = 200;
  for (const Path path : both_paths) {
    std::binary_semaphore full(0);
    std::binary_semaphore empty(1);
    Pattern passed;
    const std::jthread consumer([&] {
      const Stream own = new_stream();
      for (int round = 0; round < rounds; ++round) {
        full.acquire();
        check(device(), own, {passed.pointer, 64, passed.value});
        give(passed, via(path, own));
        own.synchronize();
        empty.release();
      }
    });
    for (int round = 0; round < rounds; ++round) {
      const Pattern block = take(2_MiB, via(path, stream()));
      write(device(), stream(), {block.pointer, 64, block.value});
      stream().synchronize();
      empty.acquire();
      passed = block;
      full.release();
    }
  }
  EXPECT_LE(stats().peak_reserved_bytes, 96_MiB);
}

TEST_P(EveryStrategy, CountsExactlyWithSeveralThreadsOnOneStream) {
  constexpr std::size_t thread_count = 4;
  constexpr std::size_t each = 40;
  std::vector<std::vector<Pattern>> kept(thread_count);
  {
    std::vector<std::jthread> threads;
    threads.reserve(thread_count);
    for (auto& blocks : kept) {
      threads.emplace_back([&] {
        for (std::size_t i = 0; i < each; ++i) {
          blocks.push_back(take(1000));
          write(device(), stream(), blocks.back());
          use_briefly(1000, via(both_paths.at(i % 2), stream()));
        }
      });
    }
  }
  EXPECT_EQ(stats().live_bytes, thread_count * each * 1000);
  EXPECT_EQ(stats().allocations, thread_count * each * 2);
  EXPECT_GE(stats().peak_live_bytes, stats().live_bytes);
  EXPECT_LE(stats().peak_live_bytes,
            ((stats().live_bytes + (thread_count * 1000)) * 9 / 8) + (32 * 64_KiB));
  for (const auto& blocks : kept) {
    check(device(), stream(), blocks);
    for (const Pattern& block : blocks) give(block);
  }
}

}  // namespace
}  // namespace quarry::test
