#include <quarry/compat/cudatemplates.hpp>

#include <array>
#include <cstdint>
#include <numeric>

#include "compat/fixture.hpp"

namespace quarry::test {
namespace {

class CudaTemplates : public Compat {};
QUARRY_RUN_UNDER_EACH_STRATEGY(CudaTemplates);

template <unsigned N>
Cuda::HostMemoryHeap<int, N> counting_array(const Cuda::Size<N>& size) {
  Cuda::HostMemoryHeap<int, N> host(size);
  std::iota(host.getBuffer(), host.getBuffer() + host.getSize(), 0);
  return host;
}

template <class T, unsigned N>
std::vector<T> contents(const Cuda::DeviceMemoryPitched<T, N>& device) {
  const Cuda::HostMemoryHeap<T, N> host(device);
  return {host.getBuffer(), host.getBuffer() + host.getNumElements()};
}

TEST_P(CudaTemplates, DescribesPaddedAndDenseLayouts) {
  const Cuda::DeviceMemoryPitched3D<float> device(100, 3, 2);
  EXPECT_EQ(device.size, Cuda::Size<3>(100, 3, 2));
  EXPECT_EQ(device.stride, Cuda::Size<3>(128, 384, 768));
  EXPECT_EQ(device.getPitch(), 512U);
  EXPECT_EQ(device.getNumElements(), 600U);
  EXPECT_EQ(device.getSize(), 768U);
  EXPECT_EQ(device.getBytes(), 3072U);
  EXPECT_EQ(live_bytes(), 3072U);

  const Cuda::HostMemoryHeap3D<float> host(static_cast<const Cuda::Layout<float, 3>&>(device));
  EXPECT_EQ(host.stride, Cuda::Size<3>(100, 300, 600));
  const Cuda::Layout<float, 2> layout(Cuda::Size<2>(10, 2));
  EXPECT_EQ(layout.getPitch(), 40U);
  EXPECT_EQ(Cuda::DeviceMemoryPitched2D<float>(layout).getPitch(), 512U);
}

TEST_P(CudaTemplates, OneDimensionAllocatesAndTakesAnIntForItsSize) {
  const int size = 5;
  Cuda::DeviceMemoryPitched1D<int> device(size);
  const Cuda::HostMemoryHeap1D<int> host = counting_array<1>(size);
  Cuda::copy(device, host);
  EXPECT_EQ(read_back(device.getBuffer(), 5), counting<int>(5));
  EXPECT_THAT(contents(Cuda::DeviceMemoryPitched1D<int>(device, 1, 2)), ElementsAre(1, 2));
  EXPECT_THAT(contents(Cuda::DeviceMemoryPitched1D<int>(host, 3, 2)), ElementsAre(3, 4));
}

TEST_P(CudaTemplates, CopiesRegionsBetweenAnyTwoKinds) {
  const Cuda::DeviceMemoryPitched3D<int> volume(counting_array<3>({4, 3, 2}));
  const Cuda::DeviceMemoryPitched3D<int> box(volume, Cuda::Size<3>(2, 1, 0),
                                             Cuda::Size<3>(2, 1, 2));
  EXPECT_THAT(contents(box), ElementsAre(6, 7, 18, 19));

  Cuda::HostMemoryHeap2D<int> host = counting_array<2>({3, 2});
  Cuda::DeviceMemoryPitched2D<int> image(host);
  Cuda::copy(image, host, Cuda::Size<2>(0, 0), Cuda::Size<2>(1, 1), Cuda::Size<2>(2, 1));
  Cuda::copy(image, image, {0, 1}, {2, 0}, {1, 1});
  EXPECT_THAT(contents(image), ElementsAre(4, 5, 2, 2, 4, 5));
  Cuda::copy(host, image, {0, 0}, {1, 0}, {1, 2});
  EXPECT_EQ(host.getBuffer()[0], 5);
  EXPECT_EQ(host.getBuffer()[3], 4);

  EXPECT_THROW(Cuda::copy(image, host, {2, 0}, {0, 0}, {2, 1}), InvalidArgument);
  EXPECT_THROW(Cuda::copy(image, counting_array<2>({2, 3})), InvalidArgument);
  EXPECT_THROW(Cuda::DeviceMemoryPitched2D<int>(host, {0, 2}, {1, 1}), InvalidArgument);
  EXPECT_THAT(contents(image), ElementsAre(4, 5, 2, 2, 4, 5));
}

TEST_P(CudaTemplates, AssignmentIsDeep) {
  Cuda::DeviceMemoryPitched2D<int> first;
  first = counting_array<2>({2, 2});
  Cuda::DeviceMemoryPitched2D<int> second(1, 1);
  second = first;
  const Cuda::DeviceMemoryPitched2D<int> third(first);
  Cuda::copy(first, first, {0, 0}, {1, 1}, {1, 1});
  EXPECT_THAT(contents(first), ElementsAre(3, 1, 2, 3));
  EXPECT_EQ(contents(second), counting<int>(4));
  EXPECT_EQ(contents(third), counting<int>(4));
}

TEST_P(CudaTemplates, AllocatesAgainAndFrees) {
  Cuda::DeviceMemoryPitched2D<char> image;
  EXPECT_EQ(image.getBuffer(), nullptr);
  image.alloc(10, 1);
  image.alloc(Cuda::Size<2>(10, 2));
  EXPECT_EQ(live_bytes(), 2 * 512U);
  expect_free_waits(image.getBuffer(), 512, [&] { image.free(); });
  EXPECT_EQ(image.getBuffer(), nullptr);
  image.alloc();
  EXPECT_EQ(live_bytes(), 2 * 512U);
  image.realloc(10, 3);
  EXPECT_EQ(live_bytes(), 3 * 512U);
  image.realloc(Cuda::Size<2>(513, 1));
  image.size[1] = 2;
  image.realloc();
  EXPECT_THROW(image.realloc(-1, 2), InvalidArgument);
  EXPECT_EQ(live_bytes(), 2 * 1024U);
}

TEST_P(CudaTemplates, TwelveByteElementsGetAPitchThatDivides) {
  using Triple = std::array<int, 3>;
  Cuda::HostMemoryHeap2D<Triple> host(5, 2);
  host.initMem(0);
  host.getBuffer()[9] = {1, 2, 3};
  const ck::DeviceMem neighbour(1);
  const Cuda::DeviceMemoryPitched2D<Triple> device(host);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(device.getBuffer()) % 512, 0U);
  EXPECT_EQ(device.getPitch(), 1536U);
  EXPECT_THAT(read_back(device.getBuffer() + device.stride[0] + 3, 2),
              ElementsAre(Triple{}, Triple{1, 2, 3}));
}

TEST_P(CudaTemplates, InitMemSetsEveryByte) {
  Cuda::DeviceMemoryPitched2D<int> image(3, 2);
  image.initMem(1);
  QUARRY_NEEDS_KERNELS();
  EXPECT_THAT(read_back(image.getBuffer(), image.getSize()), Each(0x01010101));
}

}  // namespace
}  // namespace quarry::test
