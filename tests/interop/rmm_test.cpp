// What RMM promises of a resource, on its own and on Quarry's, and the example of docs/interop.md.
// It has a program of its own, since RMM brings its own CCCL.

#include <gtest/gtest.h>

#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/aligned_resource_adaptor.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/failure_callback_resource_adaptor.hpp>
#include <rmm/mr/limiting_resource_adaptor.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>
#include <rmm/mr/tracking_resource_adaptor.hpp>

#include <chrono>
#include <cstdint>
#include <deque>
#include <future>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <quarry/interop/rmm.hpp>

#include "harness/gpu_count.hpp"

namespace {

using Resource = cuda::mr::any_resource<cuda::mr::device_accessible>;

constexpr std::size_t mib = 1U << 20U;
constexpr std::size_t more_than_any_gpu = std::size_t{1} << 45U;

void ok(cudaError_t status) { quarry::check_cuda(status, "a test's own call"); }

std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

void fill(rmm::device_buffer& buffer, char value) {
  ok(cudaMemsetAsync(buffer.data(), value, buffer.size(), buffer.stream().get()));
}

bool holds(const rmm::device_buffer& buffer, char value) {
  std::vector<char> contents(buffer.size());
  ok(cudaMemcpyAsync(contents.data(), buffer.data(), buffer.size(), cudaMemcpyDefault,
                     buffer.stream().get()));
  ok(cudaStreamSynchronize(buffer.stream().get()));
  return contents == std::vector<char>(buffer.size(), value);
}

/// Keeps the work that is queued next from running for a while.
void delay(cuda::stream_ref stream) {
  const auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
  ok(cudaLaunchHostFunc(stream.get(), sleep, nullptr));
}

/// The parameter is "rmm" for RMM's default resource, or else one of Quarry's strategies.
class RmmPromise : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (quarry::test::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    ok(cudaSetDevice(0));
    for (auto& each : streams_) each = quarry::Stream::create(0);
  }

  void TearDown() override {
    for (const auto& each : allocators_) EXPECT_EQ(each->stats().live_bytes, 0U);
    if (!IsSkipped()) {
      EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    }
  }

  /// With a `limit`, it stands for a device of that size.
  Resource make_resource(std::optional<std::size_t> limit = std::nullopt) {
    if (GetParam() == "rmm") {
      if (limit) return rmm::mr::limiting_resource_adaptor(rmm::mr::cuda_memory_resource(), *limit);
      return rmm::mr::cuda_memory_resource();
    }
    const quarry::Context ctx = quarry::Context::create(0);
    ctx.set_allocator(GetParam());
    allocators_.emplace_back(ctx.allocator())->set_limit(limit);
    return quarry::RmmResource(ctx);
  }

  cuda::stream_ref stream(std::size_t number = 0) const { return streams_.at(number)->get(); }

 private:
  std::vector<std::optional<quarry::Stream>> streams_{2};
  std::vector<std::shared_ptr<quarry::Allocator>> allocators_;
};

INSTANTIATE_TEST_SUITE_P(Parity, RmmPromise, ::testing::Values("rmm", "pool"),
                         [](const auto& info) { return info.param; });

TEST_P(RmmPromise, ABlockIsAlignedTo256BytesAndAnEmptyOneIsNull) {
  Resource resource = make_resource();
  for (const std::size_t bytes : {1UL, 255UL, 1000UL, 3 * mib + 1}) {
    const rmm::device_buffer buffer(bytes, stream(), resource);
    EXPECT_EQ(address_of(buffer.data()) % 256, 0U);
  }
  EXPECT_EQ(resource.allocate(stream(), 0, 256), nullptr);
  resource.deallocate(stream(), nullptr, 0, 256);
}

TEST_P(RmmPromise, TooLargeARequestIsOutOfMemoryAndHarmsNothing) {
  Resource resource = make_resource();
  for (const std::size_t bytes : {more_than_any_gpu, std::numeric_limits<std::size_t>::max()}) {
    EXPECT_THROW(std::ignore = resource.allocate(stream(), bytes, 256), rmm::out_of_memory);
    EXPECT_THROW(std::ignore = resource.allocate_sync(bytes, 256), rmm::out_of_memory);
  }
  resource.deallocate_sync(resource.allocate_sync(mib, 256), mib, 256);
}

TEST_P(RmmPromise, AFailureCallbackGetsTheSizeAndChoosesWhetherToTryAgain) {
  std::vector<std::size_t> sizes;
  const auto try_three_times = [&](std::size_t bytes, void* /*argument*/) {
    sizes.push_back(bytes);
    return sizes.size() < 3;
  };
  rmm::mr::failure_callback_resource_adaptor<> adaptor(make_resource(16 * mib), try_three_times,
                                                       nullptr);
  EXPECT_THROW(std::ignore = adaptor.allocate(stream(), 17 * mib, 256), rmm::out_of_memory);
  EXPECT_EQ(sizes, std::vector<std::size_t>(3, 17 * mib));
}

TEST_P(RmmPromise, SpillingFromAnotherStreamMakesRoom) {
  std::deque<void*> blocks;
  std::size_t spills = 0;
  Resource upstream = make_resource(64 * mib);
  const auto spill = [&](std::size_t /*bytes*/, void* /*argument*/) {
    if (blocks.empty()) return false;
    upstream.deallocate(stream(1), blocks.front(), 20 * mib, 256);
    blocks.pop_front();
    ++spills;
    return true;
  };
  rmm::mr::failure_callback_resource_adaptor<> adaptor(upstream, spill, nullptr);
  for (int turn = 0; turn < 10; ++turn) {
    void* block = adaptor.allocate(stream(), 20 * mib, 256);
    blocks.push_back(block);
  }
  EXPECT_EQ(spills, 7U);
  for (void* block : blocks) adaptor.deallocate(stream(), block, 20 * mib, 256);
}

TEST_P(RmmPromise, TheLimitingAdaptorCountsNothingThatWasRefused) {
  rmm::mr::limiting_resource_adaptor adaptor(make_resource(16 * mib), 32 * mib);
  void* block = adaptor.allocate(stream(), mib, 256);
  for (const std::size_t bytes : {/*upstream*/ 20 * mib, /*by the adaptor*/ 40 * mib}) {
    EXPECT_THROW(std::ignore = adaptor.allocate(stream(), bytes, 256), rmm::out_of_memory);
    EXPECT_EQ(adaptor.get_allocated_bytes(), mib);
  }
  adaptor.deallocate(stream(), block, mib, 256);
}

TEST_P(RmmPromise, TheCountingAdaptorsSeeEachBlock) {
  rmm::mr::tracking_resource_adaptor tracking(make_resource());
  rmm::mr::statistics_resource_adaptor statistics(tracking);
  {
    const rmm::device_buffer first(1024, stream(), statistics);
    const rmm::device_buffer second(2048, stream(), statistics);
    EXPECT_EQ(tracking.get_outstanding_allocations().size(), 2U);
  }
  EXPECT_EQ(statistics.get_bytes_counter().peak, 3072);
  EXPECT_EQ(tracking.get_allocated_bytes(), 0U);
}

TEST_P(RmmPromise, TheAlignedAdaptorAligns) {
  rmm::mr::aligned_resource_adaptor adaptor(make_resource(), 4096);
  const rmm::device_buffer first(100, stream(), adaptor);
  const rmm::device_buffer second(100, stream(), adaptor);
  EXPECT_EQ(address_of(first.data()) % 4096 + address_of(second.data()) % 4096, 0U);
}

TEST_P(RmmPromise, SuballocatorsServeFromItAndReportItsEnd) {
  for (const Resource& resource :
       {Resource(rmm::mr::pool_memory_resource(make_resource(256 * mib), mib)),
        Resource(rmm::mr::arena_memory_resource(make_resource(256 * mib), 64 * mib)),
        Resource(rmm::mr::binning_memory_resource(make_resource(256 * mib), 10, 12))}) {
    rmm::device_buffer small(2000, stream(), resource);
    rmm::device_buffer large(20 * mib, stream(1), resource);
    fill(small, 1);
    fill(large, 2);
    EXPECT_THROW(rmm::device_buffer(300 * mib, stream(), resource), rmm::out_of_memory);
    EXPECT_TRUE(holds(small, 1) && holds(large, 2));
  }
}

TEST_P(RmmPromise, AnotherStreamGetsAFreedBlockOnlyBehindItsWork) {
  Resource resource = make_resource(32 * mib);
  {
    rmm::device_buffer early(20 * mib, stream(), resource);
    delay(stream());
    fill(early, 1);
  }
  rmm::device_buffer late(20 * mib, stream(1), resource);
  fill(late, 2);
  ok(cudaStreamSynchronize(stream().get()));
  EXPECT_TRUE(holds(late, 2));
}

TEST_P(RmmPromise, AStreamMayEndRightAfterItsFree) {
  Resource resource = make_resource(32 * mib);
  {
    const rmm::cuda_stream short_lived;
    rmm::device_buffer early(20 * mib, cuda::stream_ref(short_lived.value()), resource);
    delay(early.stream());
    fill(early, 1);
  }
  rmm::device_buffer late(20 * mib, stream(), resource);
  fill(late, 2);
  ok(cudaDeviceSynchronize());
  EXPECT_TRUE(holds(late, 2));
}

TEST_P(RmmPromise, ACopyIsEqualAndFreesTheOriginalsBlocks) {
  Resource original = make_resource();
  Resource copy = original;
  EXPECT_TRUE(copy == original);
  copy.deallocate(stream(), original.allocate(stream(), mib, 256), mib, 256);
}

TEST_P(RmmPromise, ThreadsShareItOnTheirDefaultStreams) {
  Resource resource = make_resource();
  const auto work = [&](char value) {
    bool is_right = true;
    for (std::size_t turn = 1; turn <= 20; ++turn) {
      rmm::device_buffer buffer(turn * 10'000, cuda::stream_ref(cudaStreamPerThread), resource);
      fill(buffer, value);
      is_right = holds(buffer, value) && is_right;
    }
    return is_right;
  };
  auto other = std::async(std::launch::async, work, 1);
  EXPECT_TRUE(work(2));
  EXPECT_TRUE(other.get());
}

TEST(Rmm, TakesItsMemoryFromTheCurrentResource) {
  if (quarry::test::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const quarry::Context ctx = quarry::Context::create(0);
  rmm::mr::set_current_device_resource(quarry::RmmResource(ctx));
  {
    const std::vector<char> values(1000, 7);
    rmm::device_buffer buffer(values.data(), values.size(), cuda::stream_ref(ctx.stream().get()));
    EXPECT_EQ(ctx.allocator()->stats().live_bytes, 1000U);
    EXPECT_EQ(ctx.view(static_cast<char*>(buffer.data()), 1000).to_host(), values);
  }
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
  rmm::mr::reset_current_device_resource();
}

TEST(Rmm, AnyOtherFailureIsABadAllocWithItsCause) {
  if (quarry::test::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const quarry::Context ctx = quarry::Context::create(0);
  try {
    std::ignore = quarry::RmmResource(ctx).allocate(ctx.stream().get(), 100, 300);
    ADD_FAILURE() << "it took the alignment 300";
  } catch (const rmm::bad_alloc& error) {
    EXPECT_EQ(dynamic_cast<const rmm::out_of_memory*>(&error), nullptr);
    EXPECT_NE(std::string(error.what()).find("power of two"), std::string::npos);
  }
}

}  // namespace
