#include <new>
#include <thread>
#include <type_traits>

#include <quarry/quarry.hpp>

#include "harness/cuda.hpp"
#include "harness/each_device.hpp"
#include "harness/errors.hpp"
#include "harness/sizes.hpp"

namespace quarry::test {
namespace {

using ::testing::AllOf;

static_assert(std::is_base_of_v<std::bad_alloc, OutOfMemory>);
static_assert(std::is_nothrow_copy_constructible_v<OutOfMemory>);

TEST(Device, IsAPlainValueWithAName) {
  EXPECT_EQ(Device(3).to_string(), "device 3");
  EXPECT_EQ(Device::host().to_string(), "the host device");
  EXPECT_TRUE(Device::host().is_host());
  EXPECT_FALSE(Device(-1).is_host());
}

TEST(Device, ListsTheGpusInOrder) {
  const std::vector<Device> gpus = Device::gpus();
  ASSERT_EQ(std::ssize(gpus), gpu_count());
  for (int ordinal = 0; const Device gpu : gpus) EXPECT_EQ(gpu.ordinal(), ordinal++);
}

TEST(Device, ThatDoesNotExistIsNamedByWhateverFirstUsesIt) {
  for (const Device absent : {Device(gpu_count()), Device(-1), Device(1000)}) {
    const auto names_it = HasSubstr(absent.to_string());
    EXPECT_THAT(QUARRY_MESSAGE(Error, absent.properties()), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, absent.memory()), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, DeviceGuard(absent)), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, Stream::create(absent)), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, Stream::legacy(absent)), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, make_allocator(absent, "direct")), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, default_allocator(absent)), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, Context::create(absent)), names_it);
    EXPECT_THAT(QUARRY_MESSAGE(Error, Context::for_device(absent)), names_it);
  }
}

class AnyDevice : public OnEachDevice {};
QUARRY_RUN_ON_EACH_DEVICE(AnyDevice);

TEST_P(AnyDevice, DescribesItself) {
  const DeviceProperties properties = device().properties();
  const MemoryInfo memory = device().memory();
  EXPECT_NE(properties.name, "");
  EXPECT_GT(properties.multiprocessors, 0);
  EXPECT_EQ(properties.compute_major == 0, device().is_host());
  EXPECT_EQ(properties.total_bytes, memory.total_bytes);
  EXPECT_GT(memory.free_bytes, 0U);
  EXPECT_LE(memory.free_bytes, memory.total_bytes);
}

TEST(Device, HasLessFreeMemoryAfterAnAllocation) {
  QUARRY_NEEDS_GPUS(1);
  const std::size_t before = Device(0).memory().free_bytes;
  const RawMemory memory = raw_memory(256_MiB);
  EXPECT_LE(Device(0).memory().free_bytes, before - 256_MiB);
}

TEST(DeviceGuard, SwitchesForItsScopeAndNests) {
  QUARRY_NEEDS_GPUS(2);
  ok(cudaSetDevice(0));
  {
    const DeviceGuard outer(1);
    EXPECT_EQ(current_device(), 1);
    {
      const DeviceGuard inner(0);
      EXPECT_EQ(Device::current(), Device(0));
    }
    const DeviceGuard host(Device::host());
    EXPECT_EQ(Device::current(), Device(1));
  }
  EXPECT_EQ(current_device(), 0);
}

TEST(DeviceGuard, LeavesANewThreadOnTheDefaultDevice) {
  QUARRY_NEEDS_GPUS(2);
  std::jthread([] {
    std::ignore = Device(1).memory();
    EXPECT_EQ(current_device(), 0);
  }).join();
}

TEST(CheckCuda, ThrowsTheCodeWithItsNameAndTheAction) {
  check_cuda(cudaSuccess, "nothing");
  try {
    check_cuda(cudaErrorInvalidValue, "my copy");
    ADD_FAILURE() << "nothing was thrown";
  } catch (const CudaError& error) {
    EXPECT_EQ(error.code(), cudaErrorInvalidValue);
    EXPECT_THAT(error.what(), AllOf(HasSubstr("my copy"), HasSubstr("cudaErrorInvalidValue")));
  }
}

TEST(CheckCuda, ClearsThePendingErrorOnlyWhenItThrows) {
  QUARRY_NEEDS_GPUS(1);
  const cudaError_t status = cudaSetDevice(1000);
  check_cuda(cudaSuccess, "nothing");
  EXPECT_EQ(cudaPeekAtLastError(), status);
  EXPECT_THROW(check_cuda(status, "switching"), CudaError);
  EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
}

}  // namespace
}  // namespace quarry::test
