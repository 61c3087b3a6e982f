// This file is a consumer built with per-thread default streams, which Quarry itself is not.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM 1

#include <thread>

#include "harness/conformance.hpp"

namespace quarry::test {
namespace {

constexpr cudaStream_t zero = nullptr;

TEST_P(EveryGpuStrategy, TakesStreamZeroAsThePerThreadStreamIfTheCallerWasBuiltSo) {
  EXPECT_EQ(StreamRef(zero).get(), cudaStreamPerThread);
  EXPECT_EQ(Context::create(device(), zero).stream().get(), cudaStreamPerThread);

  std::jthread([&] {
    const Pattern block = fresh_pattern(allocator->allocate(1_MiB, zero), 1_MiB);
    write(device(), cudaStreamPerThread, block, slowly);
    allocator->deallocate(block.pointer, block.bytes, zero);
  }).join();
  const Pattern block = fresh_pattern(allocator->allocate(1_MiB, zero), 1_MiB);
  write(device(), cudaStreamPerThread, block);
  drain(device());
  EXPECT_TRUE(holds(device(), cudaStreamPerThread, block));
  allocator->deallocate(block.pointer, block.bytes, zero);
}

}  // namespace
}  // namespace quarry::test
