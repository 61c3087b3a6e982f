#include <random>
#include <thread>

#include <quarry/detail/frameworks.hpp>
#include <quarry/raw.hpp>

#include "served/program.hpp"

namespace quarry::test {
namespace {

TEST(CudaMallocAsync, ComesFromThePoolAndRecordsNoEvent) {
  under_quarry_run([] {
    const RawStream stream = raw_stream();
    const Busy busy(stream.get());
    const std::size_t records = sim::calls("cuEventRecord");
    for (int round = 0; round < 10; ++round) {
      ok(cudaFreeAsync(cuda_malloc_async(1_MiB, stream.get()), stream.get()));
    }
    EXPECT_EQ(served_stats().allocations, 10U);
    EXPECT_EQ(sim::calls("cuEventRecord"), records);
    EXPECT_EQ(sim::calls("cuMemAllocAsync"), 0U);
    EXPECT_TRUE(busy.still());
  });
}

// The simulator gives a new stream a destroyed one's handle, and fails a reuse out of order.
TEST(CudaMallocAsync, KeepsTheOrderOfStreamsThatComeAndGoOnManyThreads) {
  under_quarry_run(
      [] {
        const auto work = [](std::uint32_t seed) {
          std::mt19937 random(seed);
          for (std::uint32_t round = 0; round < 150; ++round) {
            const RawStream own = raw_stream();
            cudaStream_t stream =
                std::array{own.get(), own.get(), cudaStreamPerThread}.at(random() % 3);
            const std::size_t bytes = 4 * (1 + (random() % 2_MiB));
            const Pattern pattern{cuda_malloc_async(bytes, stream), bytes, round};
            write(0, stream, pattern, slowly);
            check(0, stream, pattern);
            if (random() % 4 != 0) {
              ok(cudaFreeAsync(pattern.pointer, stream));
              continue;
            }
            ok(cudaStreamSynchronize(stream));
            ok(cudaFree(pattern.pointer));
          }
        };
        std::vector<std::jthread> threads;
        for (std::uint32_t seed = 0; seed < 3; ++seed) threads.emplace_back(work, seed);
        threads.clear();
        EXPECT_EQ(mismatches(0), 0U);
        EXPECT_EQ(served_stats().live_bytes, 0U);
      },
      "pool:limit=128MiB");
}

TEST(CudaMallocAsync, OrdersNoBlockingStreamsFromTheLegacyOne) {
  under_quarry_run([] {
    const RawStream first = raw_stream(cudaStreamDefault);
    const RawStream second = raw_stream(cudaStreamDefault);
    const Busy busy(first.get());
    // Odd sizes leave starts that are not aligned for a texture.
    for (std::size_t bytes = 1; bytes < 200_MiB; bytes = (3 * bytes / 2) + 256) {
      cuda_malloc_async(bytes, cudaStreamLegacy);
    }
    ok(sim::launch(second.get()));
    ok(cudaStreamSynchronize(second.get()));
    EXPECT_TRUE(busy.still());
  });
}

TEST(CudaMallocAsync, OrdersNoBlockingStreamsWhenAnotherPerThreadStreamFreesIt) {
  for (const int device : {0, 1}) {
    under_quarry_run([=] {
      char* block = nullptr;
      std::thread([&] { block = cuda_malloc_async(8_MiB, cudaStreamPerThread); }).join();
      ok(cudaSetDevice(device));
      ok(cudaFreeAsync(cuda_malloc_async(1, cudaStreamPerThread), cudaStreamPerThread));
      sim::finish_work();
      const RawStream first = raw_stream(cudaStreamDefault);
      const RawStream second = raw_stream(cudaStreamDefault);
      const Busy busy(first.get());
      ok(cudaFreeAsync(block, cudaStreamPerThread));
      ok(sim::launch(second.get()));
      ok(cudaStreamSynchronize(second.get()));
      EXPECT_TRUE(busy.still());
    });
  }
}

TEST(CudaMallocAsync, IsOpenToTheGpusThatTheDefaultPoolWasOpenedTo) {
  under_quarry_run([] {
    ok(cudaSetDevice(1));
    CUmemoryPool pool = nullptr;
    ok(QUARRY_RAW(cuDeviceGetDefaultMemPool, 11020)(&pool, 0));
    const CUmemAccessDesc grant{{CU_MEM_LOCATION_TYPE_DEVICE, 1},
                                CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    ok(QUARRY_RAW(cuMemPoolSetAccess, 11020)(pool, &grant, 1));
    ok(cudaSetDevice(0));
    const RawStream stream = raw_stream();
    ok(cudaSetDevice(1));
    const Pattern pattern{cuda_malloc_async(1_MiB, stream.get()), 1_MiB, 5};
    EXPECT_EQ(served_stats(0).live_bytes, 1_MiB);
    write(1, nullptr, pattern);
    EXPECT_TRUE(holds(1, nullptr, pattern));
    ok(cudaFreeAsync(pattern.pointer, nullptr));
    EXPECT_EQ(served_stats(0).live_bytes, 0U);
  });
}

TEST(CudaMallocAsync, IsFreedBehindTheDefaultStreamOfTheCurrentGpu) {
  under_quarry_run([] {
    Context::for_device(0).allocator()->enable_peer_access(1);
    for (cudaStream_t stream : {cudaStreamLegacy, cudaStreamPerThread}) {
      char* block = cuda_malloc_async(8_MiB, stream);
      drain(0);
      {
        const CurrentDevice current(1);
        write(1, stream, {block, 8_MiB, 1}, slowly);
        ok(cudaFreeAsync(block, stream));
      }
      write(0, stream, {cuda_malloc_async(8_MiB, stream), 8_MiB, 2});
    }
  });
}

TEST(CudaMallocAsync, NoticesTheEndOfAStreamOfQuarrysOwn) {
  under_quarry_run([] {
    for (std::uint32_t round = 0; round < 3; ++round) {
      const Stream stream = Stream::create(0);
      char* block = cuda_malloc_async(8_MiB, stream);
      write(0, stream, {block, 8_MiB, round}, slowly);
      ok(cudaFreeAsync(block, stream));
    }
    Context::for_device(0).allocator()->trim();
    EXPECT_EQ(sim::bytes_in_use(0), 0U);
  });
}

TEST(CudaMallocAsync, LeavesAProgramsOwnPoolAlone) {
  under_quarry_run([] {
    ok(cudaFree(cuda_malloc(1)));
    const RawPool pool;
    const CUdeviceptr block = pool.allocate(1_MiB, nullptr);
    EXPECT_EQ(pool.attribute(CU_MEMPOOL_ATTR_USED_MEM_CURRENT), 1_MiB);
    ok(cudaFreeAsync(pointer_to(block), nullptr));
    ok(cudaStreamSynchronize(nullptr));
    EXPECT_EQ(served_stats().allocations, 1U);
  });
}

TEST(SeenCaptures, SpareQuarrysOwnPairItsDriverCalls) {
  under_quarry_run([] {
    const Context context = Context::create(0);
    const auto calls_of_a_pair = [&] {
      std::ignore = context.allocate<int>(1000);
      const std::size_t before = sim::calls();
      std::ignore = context.allocate<int>(1000);
      return sim::calls() - before;
    };
    EXPECT_EQ(calls_of_a_pair(), 0U);
    {
      const RawStream other = raw_stream();
      const Capture capture(other.get(), cudaStreamCaptureModeRelaxed);
      EXPECT_EQ(calls_of_a_pair(), 4U);
    }
    EXPECT_EQ(calls_of_a_pair(), 0U);
    ok(cudaDeviceReset());
    EXPECT_THROW(calls_of_a_pair(), DeviceLost);
  });
}

/// PyTorch's streams under a limit that holds one tensor.
struct OneTensorAtATime {
  /// Drops a tensor that a third stream is still writing, and makes one on another stream.
  void* hand_over() {
    void* dropped = pool->allocate(48_MiB, of_pytorch(0));
    write(0, streams[2].get(), {dropped, 48_MiB, 1});  // With no record_stream.
    pool->deallocate(dropped, 48_MiB, of_pytorch(0));
    return allocate_raw(Device(0), 48_MiB, of_pytorch(1));
  }

  [[nodiscard]] bool is_still_writing() const {
    return cudaStreamQuery(streams[2].get()) == cudaErrorNotReady;
  }

  [[nodiscard]] Stream of_pytorch(std::size_t index) const {
    return detail::framework_stream(detail::Framework::pytorch, 0, streams.at(index).get(),
                                    detail::StreamLifetime::outlives_its_blocks);
  }

  std::array<RawStream, 3> streams{raw_stream(), raw_stream(), raw_stream()};
  std::shared_ptr<Allocator> pool = Context::for_device(0).allocator();
};

TEST(SeenCaptures, LetAnotherStreamHaveATensorsMemoryWithNoWaitOnTheHost) {
  under_quarry_run(
      [] {
        OneTensorAtATime program;
        void* tensor = program.hand_over();
        EXPECT_TRUE(program.is_still_writing());
        write(0, program.streams[0].get(), {tensor, 48_MiB, 2});
        free_raw(tensor);
        program.pool->trim();
        EXPECT_EQ(program.pool->stats().reserved_bytes, 0U);
      },
      "pool:limit=64MiB");
}

TEST(SeenCaptures, LetTheHostWaitOnceANetworkCardMayWriteATensor) {
  under_quarry_run(
      [] {
        OneTensorAtATime program;
        void* tensor = program.hand_over();
        std::uint64_t id = 0;
        ok(QUARRY_RAW(cuPointerGetAttribute, 4000)(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                                   reinterpret_cast<CUdeviceptr>(tensor)));
        EXPECT_FALSE(program.is_still_writing());
        free_raw(tensor);
        program.hand_over();
        EXPECT_FALSE(program.is_still_writing());
      },
      "pool:limit=64MiB");
}

}  // namespace
}  // namespace quarry::test
