// The headers of compat/.

#include <algorithm>
#include <list>

#define QUARRY_MODERNGPU_STANDALONE

#include <quarry/compat/ck.hpp>
#include <quarry/compat/cudatemplates.hpp>
#include <quarry/compat/cutlass.hpp>
#include <quarry/compat/moderngpu.hpp>
#include <quarry/compat/pypo.hpp>

#include "common.hpp"

namespace release {
namespace {

class Compat : public OnGpu {
 protected:
  static Ints read(const void* device, std::size_t count) {
    Ints values(count);
    EXPECT_EQ(cudaMemcpy(values.data(), device, count * sizeof(int), cudaMemcpyDefault), 0);
    return values;
  }
  const Ints four{1, 2, 3, 4};
};

TEST_F(Compat, ComposableKernel) {
  ck::DeviceMem memory;
  memory.Realloc(16);
  memory.ToDevice(four.data());
  memory.ToDevice(&four[3], 4);
  const ck::DeviceMem copy = memory;
  memory = ck::DeviceMem(8);
  memory.SetValue(7);
  Ints back(4);
  copy.FromDevice(back.data());
  memory.FromDevice(&back[1], 4);
  memory.SetZero();
  EXPECT_TRUE(back == Ints({4, 7, 3, 4}) && read(memory.GetDeviceBuffer(), 2) == Ints(2, 0));
  EXPECT_TRUE(memory.GetBufferSize() == 8 && copy.mMemSize == 16 && copy.mpDeviceBuf != nullptr);
}

TEST_F(Compat, CutlassFunctions) {
  namespace memory = cutlass::device_memory;
  int* many = memory::allocate<int>(4);
  int* one = memory::allocate<int>();
  memory::insert_to_device(many, four.begin(), four.end());
  memory::copy_to_device(one, &four[3]);
  memory::copy_device_to_device(many, one);
  memory::copy(many + 1, &four[2], 1, cudaMemcpyHostToDevice);
  std::list<int> list(4);
  memory::insert_to_host(list.begin(), list.end(), many);
  Ints back(2);
  memory::copy_to_host(back.data(), one);
  memory::copy_host_to_host(&back[1], four.data());
  EXPECT_TRUE(list == std::list({4, 3, 3, 4}) && back == Ints({4, 1}));
  memory::free(many);
  EXPECT_EQ(memory::allocation<int>(one, 1).get(), one);
}

TEST_F(Compat, CutlassAllocation) {
  cutlass::DeviceAllocation<int> first(4);
  first.copy_from_host(four.data());
  cutlass::DeviceAllocation<int> second;
  second = first;
  first.reset(4);
  first.copy_from_device(second.get());
  second.copy_from_host(&four[3], 1);
  first.copy_from_device(second.get(), 1);
  second.copy_to_device(first.get() + 1, 1);
  first.copy_to_device(second.operator->());
  second.reallocate(3);
  Ints back(4);
  second.copy_to_host(back.data());
  first.copy_to_host(&back[3], 1);
  EXPECT_EQ(back, Ints({4, 4, 3, 4}));
  first.reset(second.release(), 3);
  EXPECT_TRUE(first.size() == 3 && first.bytes() == first.bytes(3) && second.capacity == 0);
  first.reset();
  EXPECT_EQ(live_bytes(), 0U);
}

TEST(CompatOnHost, CudaTemplates) {
  const Cuda::Layout<int, 2> shape(Cuda::Size<2>(3, 2));
  EXPECT_TRUE(shape.getPitch() == 12 && shape.getNumElements() == 6 && shape.getSize() == 6);
  EXPECT_TRUE(shape.getBytes() == 24 && shape.size[1] == 2 && shape.stride[0] == 3);
  Cuda::HostMemoryHeap2D<int> image(shape);
  Context::host().ascending(image.view());
  const Cuda::HostMemoryHeap<int, 2> corner(image, {1, 1}, {2, 1});
  Cuda::HostMemoryHeap2D<int> copy;
  copy = image;
  image.initMem(0);
  Cuda::copy(image, corner, {0, 0}, {1, 0}, {1, 1});
  EXPECT_TRUE(image.getBuffer()[0] == 5 && image.getBuffer()[1] == 0 && corner.view()(0, 0) == 4);
  Cuda::copy(image, copy);
  EXPECT_EQ(image.view()(2, 0), 2);
  Cuda::HostMemoryHeap3D<int> volume(1, 2, 3);
  volume.free();
  EXPECT_EQ(std::as_const(volume).getBuffer(), nullptr);
  volume.alloc();
  Cuda::HostMemoryHeap1D<int> line(Cuda::Size<1>(1));
  line.alloc(2), line.alloc(Cuda::Size<1>(3)), line.realloc(4), line.realloc(Cuda::Size<1>(5));
  line.realloc();
  EXPECT_TRUE(volume.view().size() == 6 && line.view().size() == 5);
}

TEST_F(Compat, CudaTemplates) {
  static_assert(std::same_as<Cuda::DeviceMemoryPitched1D<int>, Cuda::DeviceMemoryPitched<int, 1>>);
  Cuda::HostMemoryHeap2D<int> host(2, 2);
  std::ranges::copy(four, host.getBuffer());
  const Cuda::DeviceMemoryPitched2D<int> image = host;
  EXPECT_EQ(read(image.getBuffer() + image.stride[0], 2), Ints({3, 4}));
  EXPECT_EQ(image.getPitch() % 512, 0U);
}

TEST_F(Compat, PyPo) {
  const auto reals = MemUtils().cuMallFloatStack(2, 1);
  const auto pairs = MemUtils::cuMallComplexStack(2, 1);
  const auto device_reals = MemUtils::cuMallFloat(1, 1);
  const auto device_pairs = MemUtils::cuMallComplex(1, 1);
  *reals[0] = 3, *pairs[0] = {1, 2};
  MemUtils::cuMemCpFloat(device_reals, {reals[0]}, 1);
  MemUtils::cuMemCpFloat({reals[1]}, device_reals, 1, false);
  MemUtils::cuMemCpComplex(device_pairs, {pairs[0]}, 1);
  MemUtils::cuMemCpComplex({pairs[1]}, device_pairs, 1, false);
  EXPECT_TRUE(*reals[1] == 3 && pairs[1]->y == 2);
  MemUtils::deallocFloatHost(reals);
  MemUtils::deallocComplexHost(pairs);
  // PyPO frees these by resetting the device, which would end the other tests' memory too.
  EXPECT_TRUE(quarry::free_raw(device_reals[0]) && quarry::free_raw(device_pairs[0]));
  EXPECT_THROW(gpuErrchk(cudaErrorInvalidValue), quarry::CudaError);
}

TEST_F(Compat, ModernGpuContexts) {
  mgpu::CudaDevice& gpu = mgpu::CudaDevice::ByOrdinal(0);
  gpu.SetActive();
  EXPECT_TRUE(mgpu::CudaDevice::DeviceCount() > 0 && &mgpu::CudaDevice::Selected() == &gpu);
  EXPECT_TRUE(gpu.Ordinal() == 0 && gpu.NumSMs() == gpu.Prop().multiProcessorCount);
  const auto stream = quarry::Stream::create(0);
  const char* argv[] = {"program", "0"};
  for (const mgpu::ContextPtr& context : std::initializer_list<mgpu::ContextPtr>{
           mgpu::CreateCudaDevice(0), mgpu::CreateCudaDevice(2, argv),
           mgpu::CreateCudaDevice(2, argv, false), mgpu::CreateCudaDeviceStream(2, argv),
           mgpu::CreateCudaDeviceStream(0), mgpu::CreateCudaDeviceStream(2, argv, false),
           mgpu::CreateCudaDeviceAttachStream(stream),
           mgpu::CreateCudaDeviceAttachStream(0, stream), &mgpu::CudaContext::StandardContext(),
           &mgpu::CudaContext::StandardContext(0)}) {
    context->SetActive();
    EXPECT_TRUE(&context->Device() == &gpu && context->AuxStream() != context->Stream());
  }
  const mgpu::ContextPtr context = mgpu::CreateCudaDevice(0);
  EXPECT_TRUE(context->NumSMs() == gpu.NumSMs() && context->DeviceString() == gpu.DeviceString());
  EXPECT_TRUE(context->ArchVersion() == gpu.ArchVersion() && context->PageLocked() != nullptr);
  EXPECT_TRUE(context->PTXVersion() == gpu.PTXVersion() && context->Event() != nullptr);
  MGPU_SYNC_CHECK("a kernel");
  mgpu::CudaTimer timer;
  timer.Start(), context->Start(), context->Timer().Start();
  EXPECT_TRUE(timer.Split() >= 0 && timer.Throughput(1, 1) > 0);
  EXPECT_TRUE(context->Split() >= 0 && context->Throughput(1, 1) > 0);
  mgpu::CudaEvent event;
  mgpu::CudaEvent untimed(cudaEventDisableTiming);
  const cudaEvent_t handle = untimed;
  event.Swap(untimed);
  EXPECT_EQ(static_cast<cudaEvent_t>(event), handle);
}

TEST_F(Compat, ModernGpuFactories) {
  const mgpu::ContextPtr context = mgpu::CreateCudaDevice(0);
  EXPECT_EQ(read(context->Fill(2, 7)->get(), 2), Ints({7, 7}));
  EXPECT_EQ(read(context->FillAscending(4, 1, 1)->get(), 4), four);
  EXPECT_EQ(read(context->GenFunc<int>(4, [](std::size_t i) { return i + 1; })->get(), 4), four);
  EXPECT_EQ(std::ranges::max(read(context->GenRandom(1000, 1, 6)->get(), 1000)), 6);
  EXPECT_TRUE(std::ranges::is_sorted(read(context->SortRandom(100, 1, 6)->get(), 100)));
}

TEST_F(Compat, ModernGpuCopies) {
  const mgpu::ContextPtr context = mgpu::CreateCudaDevice(0);
  MGPU_MEM(int) a = context->Malloc(four);
  MGPU_MEM(int) b;
  b = context->Malloc(four.data(), 4);
  int* data = *b;
  Ints back(4);
  // Each copy moves the same four values, and the list is evaluated in order.
  for (const cudaError_t status :
       {a->FromHost(four), a->FromHost(four, 4), a->FromHost(four.data(), 4),
        a->FromHost(0, 16, four.data()), a->ToDevice(data, 4), a->ToDevice(0, 16, data),
        a->FromDevice(data, 4), a->FromDevice(0, 16, data), a->ToHost(back), a->ToHost(back, 4),
        a->ToHost(back.data(), 4), a->ToHost(0, 16, back.data()), mgpu::copyHtoD(data, back),
        mgpu::copyHtoD(data, back.data(), 4), mgpu::copyDtoD(a->get(), data, 4),
        mgpu::copyDtoD(data, a->get(), 4, cudaStreamLegacy), mgpu::copyDtoH(back, data, 4),
        mgpu::copyDtoH(back.data(), data, 4)}) {
    EXPECT_EQ(status, cudaSuccess);
  }
  EXPECT_TRUE(back == four && a->ToHost(back, 5) == cudaErrorInvalidValue);
  a.swap(b);
  EXPECT_TRUE(a->get() == data && b->Size() == 4);
}

TEST_F(Compat, ModernGpuAllocators) {
  struct Users : mgpu::CudaAlloc {
    using CudaAlloc::CudaAlloc;
    cudaError_t Malloc(std::size_t bytes, void** block) override {
      return cudaMalloc(block, bytes);
    }
    bool Free(void* block) override { return cudaFree(block) == cudaSuccess; }
    void Clear() override {}
  };
  mgpu::CudaDevice& gpu = mgpu::CudaDevice::ByOrdinal(0);
  const mgpu::ContextPtr context = mgpu::CreateCudaDevice(0);
  const mgpu::intrusive_ptr<mgpu::CudaAllocBuckets> buckets(new mgpu::CudaAllocBuckets(gpu));
  buckets->SetCapacity(8 * mib, mib);
  for (const mgpu::AllocPtr& allocator : std::initializer_list<mgpu::AllocPtr>{
           new Users(gpu), new mgpu::CudaAllocSimple(gpu), buckets,
           new mgpu::CudaAllocQuarry(gpu, "pool:limit=1GiB")}) {
    context->SetAllocator(allocator);
    EXPECT_TRUE(context->Malloc<int>(4)->Size() == 4 && &allocator->Device() == &gpu);
    EXPECT_EQ(context->GetAllocator(), allocator.get());
    allocator->Clear();
  }
  EXPECT_TRUE(buckets->Capacity() == 8 * mib && buckets->SanityCheck());
  EXPECT_TRUE(buckets->Allocated() == 0 && buckets->Committed() == 0);
}

}  // namespace
}  // namespace release
