#include <quarry/compat/cutlass.hpp>

#if __has_include(<cutlass/util/host_tensor.h>)
#include <cutlass/layout/matrix.h>
#include <cutlass/util/host_tensor.h>
#define QUARRY_HAS_CUTLASS
#endif

#include <cstdint>
#include <deque>
#include <limits>
#include <list>

#include "compat/fixture.hpp"

namespace quarry::test {
namespace {

namespace device_memory = cutlass::device_memory;

#ifdef QUARRY_HAS_CUTLASS
using BadInput = cutlass::cuda_exception;
using NoMemory = cutlass::cuda_exception;
#else
using BadInput = InvalidArgument;
using NoMemory = OutOfMemory;
#endif

class Cutlass : public Compat {};
QUARRY_RUN_UNDER_EACH_STRATEGY(Cutlass);

std::vector<int> contents(const device_memory::allocation<int>& block) {
  std::vector<int> values(block.size());
  block.copy_to_host(values.data());
  return values;
}

TEST_P(Cutlass, AllocatesCopiesAndFreesBarePointers) {
  int* first = device_memory::allocate<int>(3);
  int* second = device_memory::allocate<int>(3);
  int* single = device_memory::allocate<int>();
  EXPECT_EQ(live_bytes(), 7 * sizeof(int));

  std::vector<int> host = counting(3, 1);
  device_memory::copy_to_device(first, host.data(), 3);
  device_memory::copy_device_to_device(second, first, 3);
  device_memory::copy(single, second + 2, 1, cudaMemcpyDeviceToDevice);
  device_memory::copy_to_host(host.data(), single);
  std::vector<int> other(3);
  device_memory::copy_host_to_host(other.data(), host.data(), 3);
  EXPECT_THAT(other, ElementsAre(3, 2, 3));
  EXPECT_THROW(device_memory::copy_to_device(single, host.data(), 2), BadInput);

  Context::for_device(0).set_allocator("direct");
  expect_free_waits(first, 12, [&] { device_memory::free(first); });
  device_memory::free(second);
  device_memory::free(single);
  device_memory::free(static_cast<int*>(nullptr));
  EXPECT_THAT(QUARRY_MESSAGE(BadInput, device_memory::free(single)), HasSubstr("already freed"));
}

TEST_P(Cutlass, InsertsRangesThatAreScatteredOrEmpty) {
  const device_memory::allocation<int> block(1000);
  std::vector<int> array = counting(1000, 1);
  const std::deque<int> pieces(array.rbegin(), array.rend());
  device_memory::insert_to_device(block.get(), pieces.begin(), pieces.end());
  device_memory::insert_to_device(block.get(), array.begin(), array.begin() + 1);
  std::list<int> list(3);
  device_memory::insert_to_host(list.begin(), list.end(), block.get());
  EXPECT_THAT(list, ElementsAre(1, 999, 998));
  device_memory::insert_to_host(array.begin(), array.end(), block.get());
  EXPECT_TRUE(std::equal(array.begin() + 1, array.end(), pieces.begin() + 1));

  std::vector<int> none;
  device_memory::insert_to_device(block.get(), none.begin(), none.end());
  device_memory::insert_to_host(none.begin(), none.end(), block.get());
  EXPECT_EQ(contents(block), array);
}

TEST_P(Cutlass, AnAllocationCopiesInEveryDirection) {
  const cutlass::DeviceAllocation<int> block = 3;
  EXPECT_EQ(block.capacity, 3U);
  EXPECT_EQ(block.bytes(), 12U);
  EXPECT_EQ(block.operator->(), block.get());
  block.copy_from_host(counting(3, 1).data());

  const cutlass::DeviceAllocation<int> other(3);
  block.copy_to_device(other.get());
  block.copy_from_host(counting(2, 7).data(), 2);
  block.copy_to_device(other.get(), 1);
  EXPECT_THAT(contents(other), ElementsAre(7, 2, 3));
  block.copy_from_device(other.get() + 2, 1);
  other.copy_from_device(block.get());
  std::vector<int> host(4);
  other.copy_to_host(host.data(), 2);
  EXPECT_THAT(host, ElementsAre(3, 8, 0, 0));
  EXPECT_THROW(other.copy_to_host(host.data(), 4), BadInput);
}

TEST_P(Cutlass, AnAllocationIsCopiedDeeplyMovedAndResized) {
  device_memory::allocation<int> block;
  EXPECT_EQ(block.get(), nullptr);
  block.reset(3);
  block.copy_from_host(counting(3, 1).data());
  device_memory::allocation<int> copy = block;
  block.reallocate(2);
  EXPECT_THAT(contents(block), ElementsAre(1, 2));
  copy.reallocate(1000);
  EXPECT_THAT(read_back(copy.get(), 3), ElementsAre(1, 2, 3));

  copy = block;
  const device_memory::allocation<int> moved = std::move(block);
  EXPECT_EQ(block.size(), 0U);
  EXPECT_NE(copy.get(), moved.get());
  EXPECT_EQ(contents(copy), contents(moved));
  expect_free_waits(copy.get(), 8, [&] { copy.reset(); });
  EXPECT_EQ(live_bytes(), 8U);
}

TEST_P(Cutlass, AnAllocationTakesOverOnlyWhatItCanFree) {
  device_memory::allocation<int> block(device_memory::allocate<int>(4), 4);
  block.reset(block.get(), 2);
  int* released = block.release();
  EXPECT_EQ(block.size(), 0U);
  EXPECT_EQ(live_bytes(), 16U);

  const RawMemory foreign = raw_memory(16);
  EXPECT_THROW(block.reset(static_cast<int*>(foreign.get()), 4), BadInput);
  EXPECT_THROW(block.reset(released, 5), BadInput);
  block.reset(released, 4);
}

TEST_P(Cutlass, RefusesSizesThatOverflowOrDoNotFit) {
  constexpr std::size_t wraps_to_four = std::numeric_limits<std::size_t>::max() / 4 + 2;
  device_memory::allocation<int> block(1);
  EXPECT_THROW(device_memory::allocate<int>(wraps_to_four), BadInput);
  EXPECT_THROW(block.reset(wraps_to_four), BadInput);
  EXPECT_THAT(QUARRY_MESSAGE(NoMemory, block.reallocate(too_many_bytes)),
              HasSubstr("out of memory"));
  EXPECT_EQ(block.size(), 1U);
}

#ifdef QUARRY_HAS_CUTLASS

template <class Element>
void round_trip_a_tensor(std::size_t bytes) {
  using Tensor = cutlass::HostTensor<Element, cutlass::layout::RowMajor>;
  const auto value_at = [](int i) { return Element(i % 7 - 3); };
  Tensor tensor({3, 5});
  EXPECT_EQ(find_raw(tensor.device_data()).value_or(RawBlock{}).bytes, bytes);
  for (int i = 0; i < 15; ++i) tensor.at({i / 5, i % 5}) = value_at(i);
  tensor.sync_device();

  Tensor other({1, 1});
  other.resize({3, 5});
  other.copy_in_device_to_device(tensor.device_data());
  Tensor copy = other;
  copy.sync_host();
  for (int i = 0; i < 15; ++i) EXPECT_TRUE(Element(copy.at({i / 5, i % 5})) == value_at(i)) << i;
}

TEST_P(Cutlass, ItsOwnHostTensorWorksOnTop) {
  round_trip_a_tensor<float>(60);
  round_trip_a_tensor<cutlass::half_t>(30);
  round_trip_a_tensor<cutlass::int4b_t>(8);
}

TEST_P(Cutlass, AnOddCountOfFourBitElementsRoundsUp) {
  using Nibbles = device_memory::allocation<cutlass::uint4b_t>;
  EXPECT_EQ(Nibbles::bytes(1), 1U);
  EXPECT_EQ(Nibbles::bytes(std::size_t{1} << 63U), std::size_t{1} << 62U);
  const Nibbles block(3);
  EXPECT_EQ(live_bytes(), 2U);
  const std::uint8_t packed[] = {0x21, 0x03};
  block.copy_from_host(reinterpret_cast<const cutlass::uint4b_t*>(packed));
  EXPECT_THAT(read_back(reinterpret_cast<std::uint8_t*>(block.get()), 2), ElementsAre(0x21, 0x03));
}

TEST_P(Cutlass, ItsExceptionCarriesTheCudaError) {
  EXPECT_THAT([] { device_memory::allocate<char>(too_many_bytes); },
              ::testing::Throws<cutlass::cuda_exception>(::testing::Property(
                  &cutlass::cuda_exception::cudaError, cudaErrorMemoryAllocation)));
}

#else

TEST_P(Cutlass, ItsOwnHostTensorWorksOnTop) { GTEST_SKIP() << "needs the option cutlass_dir"; }

#endif

}  // namespace
}  // namespace quarry::test
