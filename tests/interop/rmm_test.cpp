// RMM on Quarry, with the example from docs/interop.md. It has a program of its own, since RMM
// brings its own CCCL.

#include <gtest/gtest.h>

#include <rmm/device_buffer.hpp>
#include <rmm/mr/per_device_resource.hpp>

#include <quarry/interop/cccl.hpp>

#include "harness/gpu_count.hpp"

namespace {

TEST(Rmm, TakesItsMemoryFromTheCurrentResource) {
  if (quarry::test::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
  const quarry::Context ctx = quarry::Context::create(0);
  rmm::mr::set_current_device_resource(quarry::CcclResource(ctx));
  {
    const std::vector<char> values(1000, 7);
    rmm::device_buffer buffer(values.data(), values.size(), cuda::stream_ref(ctx.stream().get()));
    EXPECT_EQ(ctx.allocator()->stats().live_bytes, 1000U);
    EXPECT_EQ(ctx.view(static_cast<char*>(buffer.data()), 1000).to_host(), values);
  }
  EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
  rmm::mr::reset_current_device_resource();
}

}  // namespace
