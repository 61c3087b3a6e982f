// Debian's dlpack.h is from before versioned tensors, so this uses the newer one that PyTorch
// ships.
#include <ATen/dlpack.h>
#include <gtest/gtest.h>

#include <quarry/context.hpp>
#include <quarry/interop/dlpack.hpp>

namespace {

TEST(VersionedDlpack, DescribesABufferAndFreesItThroughTheDeleter) {
  const quarry::Context ctx = quarry::Context::create(quarry::Device::host());
  ctx.set_allocator("direct");
  for (const bool names_stream : {false, true}) {
    quarry::VersionedDlpackTensor tensor =
        names_stream ? quarry::to_versioned_dlpack(ctx.upload({1, 2, 3}), ctx.stream())
                     : quarry::to_versioned_dlpack(ctx.upload({1, 2, 3}));
    EXPECT_EQ(tensor->version.major, 1U);
    EXPECT_EQ(tensor->flags, 0U);
    EXPECT_EQ(tensor->dl_tensor.shape[0], 3);
    EXPECT_EQ(static_cast<int*>(tensor->dl_tensor.data)[2], 3);
    EXPECT_EQ(ctx.allocator()->stats().live_bytes, 12U);
    tensor.reset();
    EXPECT_EQ(ctx.allocator()->stats().live_bytes, 0U);
  }
}

}  // namespace
