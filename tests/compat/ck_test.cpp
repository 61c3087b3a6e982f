#include <quarry/compat/ck.hpp>

#include <array>
#include <optional>
#include <stdexcept>

#include "compat/fixture.hpp"
#include "harness/child.hpp"

namespace quarry::test {
namespace {

using ck::DeviceMem;

class ComposableKernel : public Compat {};
QUARRY_RUN_UNDER_EACH_STRATEGY(ComposableKernel);

std::vector<int> contents(const DeviceMem& memory) {
  std::vector<int> values(memory.GetBufferSize() / sizeof(int));
  memory.FromDevice(values.data());
  return values;
}

TEST_P(ComposableKernel, CopiesAllOrTheFirstBytes) {
  const DeviceMem memory(sizeof(int) * 4);
  EXPECT_EQ(memory.GetDeviceBuffer(), memory.mpDeviceBuf);
  EXPECT_EQ(memory.mMemSize, 16U);
  EXPECT_EQ(live_bytes(), 16U);

  memory.ToDevice(counting(4, 1).data());
  memory.ToDevice(counting(4, 7).data(), 8);
  EXPECT_THAT(contents(memory), ElementsAre(7, 8, 3, 4));
  std::array<int, 2> first{};
  memory.FromDevice(first.data(), 4);
  EXPECT_THAT(first, ElementsAre(7, 0));
}

TEST_P(ComposableKernel, SetsValuesOfAnySizeThatDivides) {
  const DeviceMem memory(24);
  EXPECT_THROW(memory.SetValue(std::array<char, 5>{}), std::runtime_error);
  memory.SetValue(std::array{1, 2, 3});
  QUARRY_NEEDS_KERNELS();
  EXPECT_THAT(contents(memory), ElementsAre(1, 2, 3, 1, 2, 3));
  memory.SetZero();
  EXPECT_THAT(contents(memory), Each(0));
}

TEST_P(ComposableKernel, StartsEmptyAndReallocates) {
  DeviceMem memory;
  EXPECT_EQ(memory.GetDeviceBuffer(), nullptr);
  memory.SetZero();
  memory.ToDevice(nullptr);
  memory.Realloc(100);
  expect_free_waits(memory.GetDeviceBuffer(), 100, [&] { memory.Realloc(200); });
  EXPECT_EQ(memory.GetBufferSize(), 200U);
  EXPECT_EQ(live_bytes(), 200U);
}

TEST_P(ComposableKernel, ACopyHasMemoryOfItsOwn) {
  DeviceMem original(8);
  original.ToDevice(counting(2, 1).data());
  std::vector<DeviceMem> copies(2, original);
  copies.emplace_back() = original;
  original.ToDevice(counting(2, 5).data());
  for (const DeviceMem& copy : copies) EXPECT_THAT(contents(copy), ElementsAre(1, 2));
  EXPECT_EQ(live_bytes(), 4 * 8U);
}

TEST_P(ComposableKernel, RefusesToCopyPastTheEnd) {
  const DeviceMem memory(8);
  memory.ToDevice(counting(2, 1).data());
  std::array<int, 3> host{};
  EXPECT_THROW(memory.ToDevice(host.data(), 9), std::runtime_error);
  EXPECT_THROW(memory.FromDevice(host.data(), 9), std::runtime_error);
  EXPECT_THROW(memory.ToDevice(nullptr), std::runtime_error);
  EXPECT_THAT(contents(memory), ElementsAre(1, 2));
  EXPECT_THAT(host, Each(0));
}

TEST_P(ComposableKernel, AFailedReallocLeavesNoPointer) {
  DeviceMem memory(8);
  EXPECT_THAT(QUARRY_MESSAGE(std::runtime_error, memory.Realloc(too_many_bytes)),
              HasSubstr("out of memory"));
  EXPECT_EQ(memory.GetDeviceBuffer(), nullptr);
  EXPECT_EQ(memory.GetBufferSize(), 0U);
}

TEST(CompatOwners, FromBeforeAResetSpareTheBlockThatHasTheirAddressNow) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    struct Owners {
      DeviceMem ck{1_MiB};
      cutlass::DeviceAllocation<char32_t> cutlass{1_MiB};
      Cuda::DeviceMemoryPitched1D<char> cudatemplates{1_MiB};
      mgpu::ContextPtr context = mgpu::CreateCudaDeviceStream(0);
      MGPU_MEM(char) moderngpu = context->Malloc<char>(1_MiB);
    };
    for (const char* spec : {"direct", "caching", "async", "pool"}) {
      Context::for_device(0).set_allocator(spec);
      std::optional<Owners> old(std::in_place);
      ok(cudaDeviceReset());
      const Owners fresh;
      old.reset();
      EXPECT_EQ(Context::for_device(0).allocator()->stats().live_bytes, 7_MiB) << spec;
    }
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  });
}

}  // namespace
}  // namespace quarry::test
