#include <memory>

#include <quarry/quarry.hpp>

#include "harness/cuda.hpp"
#include "harness/each_device.hpp"
#include "harness/errors.hpp"
#include "harness/platform.hpp"
#include "harness/work.hpp"

namespace quarry::test {
namespace {

class GpuStream : public ::testing::Test {
 protected:
  void SetUp() override { QUARRY_NEEDS_GPUS(1); }

  void TearDown() override { expect_no_leaks(); }

  std::function<void()> expect_no_leaks = leak_check();
};

TEST_F(GpuStream, IsNonBlockingAndLivesAsLongAsAnyCopyOrBorrower) {
  auto first = std::make_unique<Stream>(Stream::create(0));
  const Stream borrower = Stream::borrow(0, *first);
  EXPECT_EQ(borrower.get(), first->get());
  first.reset();
  unsigned flags = 0;
  ok(cudaStreamGetFlags(borrower, &flags));
  EXPECT_EQ(flags, cudaStreamNonBlocking);
}

TEST_F(GpuStream, LeavesABorrowedHandleAlive) {
  const RawStream raw = raw_stream();
  EXPECT_EQ(Stream::borrow(0, raw.get()).get(), raw.get());
  EXPECT_EQ(cudaStreamSynchronize(raw.get()), cudaSuccess);
}

TEST_F(GpuStream, NamesTheDefaultStreamsExplicitly) {
  EXPECT_EQ(Stream::legacy(0).get(), cudaStreamLegacy);
  EXPECT_EQ(Stream::borrow(0, nullptr).get(), cudaStreamLegacy);
  EXPECT_EQ(Stream::borrow(0, cudaStreamPerThread).get(), cudaStreamPerThread);
}

TEST_F(GpuStream, CannotBeBorrowedForAnotherDevice) {
  const Stream stream = Stream::create(0);
  EXPECT_THROW(std::ignore = Stream::borrow(Device::host(), stream), InvalidArgument);
  EXPECT_THROW(std::ignore = Stream::borrow(Device::host(), stream.get()), InvalidArgument);
  EXPECT_THROW(std::ignore = Stream::borrow(0, Stream::create(Device::host())), InvalidArgument);
}

TEST_F(GpuStream, SynchronizeWaitsForItsWork) {
  const RawMemory memory = raw_memory(4);
  const Stream stream = Stream::create(0);
  write(0, stream, {memory.get(), 4, 1}, slowly);
  stream.synchronize();
  EXPECT_EQ(cudaStreamQuery(stream), cudaSuccess);
}

TEST_F(GpuStream, EndsWithoutWaitingForItsWork) {
  auto stream = std::make_unique<Stream>(Stream::create(0));
  const Busy busy(*stream);
  stream.reset();
  EXPECT_TRUE(busy.still());
}

TEST_F(GpuStream, WaitOrdersTwoStreamsWithoutBlockingTheCaller) {
  const RawMemory memory = raw_memory(4);
  const Pattern pattern{memory.get(), 4, 0x5EED};
  const Stream producer = Stream::create(0);
  const Stream consumer = Stream::create(0);
  {
    const Busy busy(producer);
    write(0, producer, pattern, slowly);
    consumer.wait(Event(producer));
    check(0, consumer, pattern);
    EXPECT_TRUE(busy.still());
  }
  EXPECT_EQ(mismatches(0), 0U);
}

TEST_F(GpuStream, KnowsWhenItIsCapturedAndThenRefusesToSynchronize) {
  const Stream stream = Stream::create(0);
  Capture capture(stream);
  EXPECT_TRUE(stream.capturing());
  EXPECT_THAT(QUARRY_MESSAGE(Error, stream.synchronize()), HasSubstr("captur"));
  EXPECT_TRUE(capture.valid());
  capture.end();
  EXPECT_FALSE(stream.capturing());
}

TEST(HostStream, EqualsItsCopiesAloneEvenAfterAMove) {
  Stream stream = Stream::create(Device::host());
  const Stream moved = std::move(stream);
  EXPECT_TRUE(moved == stream);
  EXPECT_FALSE(moved == Stream::create(Device::host()));
}

TEST(HostStream, HasNoHandleAndIsNeverCaptured) {
  for (const Stream& stream : {Stream::create(Device::host()), Stream::legacy(Device::host())}) {
    EXPECT_EQ(stream.get(), nullptr);
    EXPECT_EQ(stream.device(), Device::host());
    EXPECT_FALSE(stream.capturing());
  }
}

}  // namespace
}  // namespace quarry::test
