#include <chrono>
#include <thread>

#include <quarry/quarry.hpp>

#include "harness/cuda.hpp"
#include "harness/each_device.hpp"
#include "harness/errors.hpp"
#include "harness/work.hpp"

namespace quarry::test {
namespace {

class Events : public OnEachDevice {
 protected:
  /// Has the stream take at least `slowly` over something.
  static void spend_time(const Stream& stream) {
    if (device().is_host()) return std::this_thread::sleep_for(slowly);
    write(device(), stream, Pattern{}, slowly);
  }

  /// Leaves room for the GPU's two clocks to disagree.
  static constexpr auto at_least = slowly * 0.9;
};
QUARRY_RUN_ON_EACH_DEVICE(Events);

TEST_P(Events, AreDoneAfterSynchronize) {
  const Stream stream = Stream::create(device());
  spend_time(stream);
  const Event event(stream);
  event.synchronize();
  EXPECT_TRUE(event.done());
  EXPECT_EQ(event.get() == nullptr, device().is_host());
}

TEST_P(Events, TimeTheWorkBetweenThemAndOutliveTheirStream) {
  const auto [start, end] = [] {
    const Stream stream = Stream::create(device());
    const Event before(stream);
    spend_time(stream);
    return std::pair(before, Event(stream));
  }();
  EXPECT_GE(end.since(start), at_least);
}

TEST_P(Events, MakeATimerThatAddsUpUntilItIsRestarted) {
  const Stream stream = Stream::create(device());
  const Timer whole(stream);
  Timer lap(stream);
  spend_time(stream);
  EXPECT_GE(lap.elapsed(), at_least);
  lap.restart();
  spend_time(stream);
  const auto second_lap = lap.elapsed();
  EXPECT_GE(second_lap, at_least);
  EXPECT_GE(whole.elapsed() - second_lap, at_least);
}

TEST(Event, IsNotDoneWhileItsStreamIsBusy) {
  QUARRY_NEEDS_GPUS(1);
  const Stream stream = Stream::create(0);
  const Busy busy(stream);
  EXPECT_FALSE(Event(stream).done());
}

TEST(Event, OfAGpuIsWaitedForByAHostStream) {
  QUARRY_NEEDS_GPUS(1);
  const Stream stream = Stream::create(0);
  write(0, stream, Pattern{}, slowly);
  const Event event(stream);
  Stream::create(Device::host()).wait(event);
  EXPECT_TRUE(event.done());
}

TEST(Event, CannotBeTimedAgainstAnotherDevices) {
  QUARRY_NEEDS_GPUS(1);
  const Event gpu(Stream::create(0));
  const Event host(Stream::create(Device::host()));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, gpu.since(host)), HasSubstr("device"));
}

TEST(Event, FromBeforeACaptureCanBeAskedAfterDuringIt) {
  QUARRY_NEEDS_GPUS(1);
  const Stream stream = Stream::create(0);
  const Event older(stream);
  const Capture capture(stream);
  older.synchronize();
  EXPECT_TRUE(older.done());
  EXPECT_TRUE(capture.valid());
}

}  // namespace
}  // namespace quarry::test
