#pragma once

#include <gtest/gtest.h>

#include <ostream>

#include <quarry/device.hpp>

#include "harness/gpu_count.hpp"

namespace quarry {

inline void PrintTo(Device device, std::ostream* out) { *out << device.to_string(); }

namespace test {

/// A fixture whose tests run on the host device, and on GPU 0 when there is one.
class OnEachDevice : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!device().is_host() && gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  }

  static Device device() { return GetParam(); }
};

}  // namespace test
}  // namespace quarry

#define QUARRY_RUN_ON_EACH_DEVICE(Suite)                                              \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values(::quarry::Device::host(), 0), \
                           [](const auto& info) { return info.param.is_host() ? "host" : "gpu"; })
