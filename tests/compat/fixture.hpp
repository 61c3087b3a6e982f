#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <vector>

// All five together, in every test's translation unit.
#include <quarry/compat/ck.hpp>
#include <quarry/compat/cudatemplates.hpp>
#include <quarry/compat/cutlass.hpp>
#include <quarry/compat/moderngpu.hpp>
#include <quarry/compat/pypo.hpp>

#include "harness/counting.hpp"
#include "harness/cuda.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"
#include "harness/sizes.hpp"
#include "harness/work.hpp"

namespace quarry::test {

using ::testing::Each;
using ::testing::ElementsAre;

/// More than any device has.
inline constexpr std::size_t too_many_bytes = std::size_t{1} << 45U;

/// Gives GPU 0's standard context a new allocator, to which a test must return all it takes.
class Compat : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    QUARRY_NEEDS_GPUS(1);
    ok(cudaSetDevice(0));
    cudaGetLastError();
    previous_ = Context::for_device(0).allocator();
    Context::for_device(0).set_allocator(GetParam());
    allocator_ = Context::for_device(0).allocator();
  }

  void TearDown() override {
    if (!allocator_) return;
    EXPECT_EQ(mismatches(0), 0U);
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    EXPECT_EQ(live_bytes(), 0U);
    Context::for_device(0).set_allocator(previous_);
  }

  std::size_t live_bytes() const { return allocator_->stats().live_bytes; }
  std::size_t reserved_bytes() const { return allocator_->stats().reserved_bytes; }

  /// Expects `free` to wait for work on a stream that the legacy one does not wait for.
  template <class Free>
  static void expect_free_waits(void* pointer, std::size_t bytes, const Free& free) {
    const RawStream stream = raw_stream();
    write(0, stream.get(), {pointer, bytes, 1}, slowly);
    free();
    EXPECT_EQ(cudaStreamQuery(stream.get()), cudaSuccess);
  }

 private:
  std::shared_ptr<Allocator> previous_;
  std::shared_ptr<Allocator> allocator_;
};

/// Reads device memory with plain CUDA.
template <class T>
std::vector<T> read_back(const T* device, std::size_t count) {
  std::vector<T> values(count);
  ok(cudaMemcpy(values.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

}  // namespace quarry::test

#define QUARRY_RUN_UNDER_EACH_STRATEGY(Suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(Compat, Suite, ::testing::Values("direct", "caching", "async", "pool"), \
                           [](const auto& info) { return std::string(info.param); })

/// Ends a test on the simulator, which does not run the factories' kernels.
#define QUARRY_NEEDS_KERNELS() \
  if (::quarry::test::simulated()) GTEST_SKIP() << "needs kernels that really run"
