#include <quarry/compat/pypo.hpp>

#include <algorithm>
#include <cstdlib>

#include "compat/fixture.hpp"
#include "harness/child.hpp"

namespace quarry::test {
namespace {

/// Its callers never free, so each test has a process to itself.
class PyPO : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { QUARRY_NEEDS_GPUS(1); }

  static void in_program(const std::function<void()>& body) {
    in_child([&] {
      setenv("QUARRY_ALLOCATOR", GetParam(), 1);
      body();
      EXPECT_EQ(Context::for_device(0).allocator()->spec(), GetParam());
    });
  }
};
QUARRY_RUN_UNDER_EACH_STRATEGY(PyPO);

/// Sends real and complex fields to the device and back.
void run_job(float mark) {
  int n = 3;
  int size = 100;
  MemUtils memutil;
  std::vector<float*> grid = memutil.cuMallFloatStack(n, size);
  std::vector<cuFloatComplex*> field = memutil.cuMallComplexStack(n, size);
  const std::vector<float*> device_grid = memutil.cuMallFloat(n, size);
  const std::vector<cuFloatComplex*> device_field = memutil.cuMallComplex(n, size);
  for (int i = 0; i < n; ++i) {
    std::fill_n(grid[i], size, mark + i);
    std::fill_n(field[i], size, make_cuFloatComplex(mark, i));
  }
  memutil.cuMemCpFloat(device_grid, grid, size);
  memutil.cuMemCpComplex(device_field, field, size);
  gpuErrchk(cudaDeviceSynchronize());

  std::ranges::reverse(grid);
  std::ranges::reverse(field);
  memutil.cuMemCpFloat(grid, device_grid, size, false);
  memutil.cuMemCpComplex(field, device_field, size, false);
  for (int i = 0; i < n; ++i) {
    EXPECT_EQ(std::count(grid[i], grid[i] + size, mark + i), size);
    EXPECT_EQ(field[i][size - 1].x, mark);
    EXPECT_EQ(field[i][size - 1].y, i);
  }
  memutil.deallocFloatHost(grid);
  memutil.deallocComplexHost(field);
}

TEST_P(PyPO, MemoryStaysLevelOverJobsThatEndInAReset) {
  in_program([] {
    constexpr std::size_t job_bytes = 256_MiB;
    std::size_t free_at_first = 0;
    // A real reset is slow, so there the four strategies share the hundred jobs.
    for (int job = 0; job < (simulated() ? 100 : 25); ++job) {
      run_job(job);
      std::ignore = MemUtils::cuMallFloat(4, job_bytes / 4 / sizeof(float));
      const std::size_t free_now = Device(0).memory().free_bytes;
      if (job == 0) free_at_first = free_now;
      ASSERT_GT(free_now + job_bytes / 4, free_at_first) << "in job " << job;
      gpuErrchk(cudaDeviceReset());
    }
    EXPECT_EQ(Context::host().allocator()->stats().live_bytes, 0U);
  });
}

TEST_P(PyPO, RefusesBadLengthsAndSignsAndChangesNothing) {
  in_program([] {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, MemUtils::cuMallFloat(-1, 4)), HasSubstr("-1"));
    EXPECT_THROW(MemUtils::cuMallComplex(1, -4), InvalidArgument);
    EXPECT_THROW(MemUtils::cuMallFloatStack(1, -4), InvalidArgument);

    const std::vector<float*> device = MemUtils::cuMallFloat(2, 4);
    const std::vector<float*> host = MemUtils::cuMallFloatStack(2, 4);
    for (float* array : host) std::fill_n(array, 4, 1.0F);
    MemUtils::cuMemCpFloat(device, host, 4);
    std::vector<float> other(5, 2.0F);
    EXPECT_THROW(MemUtils::cuMemCpFloat(device, {other.data()}, 4), InvalidArgument);
    EXPECT_THROW(MemUtils::cuMemCpFloat(device, {other.data(), nullptr}, 4), InvalidArgument);
    EXPECT_THROW(MemUtils::cuMemCpFloat({device[0]}, {other.data()}, 5), InvalidArgument);
    EXPECT_THROW(MemUtils::cuMemCpFloat({device[0]}, {other.data()}, -1), InvalidArgument);
    EXPECT_THAT(read_back(device[0], 4), Each(1.0F));

    EXPECT_THROW(MemUtils::deallocFloatHost({host[0], device[0]}), InvalidArgument);
    MemUtils::deallocFloatHost(host);
    EXPECT_THROW(MemUtils::deallocFloatHost(host), InvalidArgument);

    const auto allocator = Context::for_device(0).allocator();
    allocator->set_limit(64_MiB);
    EXPECT_THROW(MemUtils::cuMallFloat(8, 4_MiB), OutOfMemory);
    EXPECT_EQ(allocator->stats().live_bytes, 2 * 4 * sizeof(float));
  });
}

TEST(CompatPyPO, AFailedCallThrowsWithItsTextAndPlace) {
  const auto job = [] { gpuErrchk(cudaSetDevice(-1)) };
  EXPECT_THAT(QUARRY_MESSAGE(CudaError, job()),
              ::testing::ContainsRegex(R"(cudaSetDevice\(-1\) at .*pypo_test.cpp:[0-9]+)"));
}

}  // namespace
}  // namespace quarry::test
