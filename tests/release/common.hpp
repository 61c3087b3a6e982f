#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <quarry/quarry.hpp>

namespace release {

using quarry::Context;
using quarry::Device;
using quarry::InvalidArgument;
using Ints = std::vector<int>;

inline constexpr std::size_t mib = std::size_t{1} << 20U;

/// Asks CUDA and not Quarry, so that no fault of Quarry's can pass for a missing GPU.
inline bool has_gpu() {
  int count = 0;
  int driver = 0;
  EXPECT_EQ(cudaDriverGetVersion(&driver), cudaSuccess);
  const cudaError_t status = driver == 0 ? cudaErrorNoDevice : cudaGetDeviceCount(&count);
  EXPECT_TRUE(status == cudaSuccess || status == cudaErrorNoDevice) << cudaGetErrorName(status);
  return status != cudaErrorNoDevice;
}

inline bool is_multiple(const void* pointer, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

/// Gives GPU 0's standard context a new allocator, to which the test must return all it takes.
class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
    Context::for_device(0).set_allocator("pool");
  }
  void TearDown() override {
    if (IsSkipped()) return;
    Context::for_device(0).allocator()->trim();  // It completes the frees that were put off.
    EXPECT_EQ(live_bytes(), 0U);
  }
  static std::size_t live_bytes() { return Context::for_device(0).allocator()->stats().live_bytes; }
};

/// Runs on the host device and on GPU 0.
class OnEachDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (!on_host() && !has_gpu()) GTEST_SKIP() << "needs a GPU";
  }
  static bool on_host() { return GetParam() == "host"; }
  static Device device() { return on_host() ? Device::host() : Device(0); }
  static Context context(const std::string& spec = "pool") {
    Context made = Context::create(device());
    made.set_allocator(spec);
    return made;
  }
};

}  // namespace release

#define RELEASE_ON_EACH_DEVICE(Suite)                                 \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values("host", "gpu"), \
                           [](const auto& info) { return info.param; })
