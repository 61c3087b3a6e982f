// Simulated machines whose driver is missing, too old or slow to start.

#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "harness/cuda.hpp"
#include "harness/errors.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

TEST(Driver, WhenMissingIsNamedAndNeverReplacedByTheHost) {
  in_child([] {
    sim::remove_driver();
    EXPECT_TRUE(Device::gpus().empty());
    EXPECT_THAT(QUARRY_MESSAGE(Error, Context::create(0)), HasSubstr("driver"));
    EXPECT_THAT(QUARRY_MESSAGE(Error, Context::for_device(0)), HasSubstr("driver"));
    EXPECT_THAT(QUARRY_MESSAGE(Error, Device::current()), HasSubstr("driver"));
    EXPECT_EQ(cudaPeekAtLastError(), cudaSuccess);
  });
}

TEST(Driver, IsNeverCalledForTheHostDevice) {
  for (const char* spec : {"pool", "direct:check,poison"}) {
    const Context context = Context::create(Device::host());
    context.set_allocator(spec);
    std::ignore = context.allocate<int>(1000);
    std::ignore = Timer(context.stream()).elapsed();
    context.synchronize();
    context.allocator()->trim();
  }
  EXPECT_EQ(sim::calls(), 0U);
}

TEST(Driver, ThatLacksAFunctionIsRefusedWithItsName) {
  in_child([] {
    sim::remove_driver_function("cuStreamGetId");
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, Context::create(0)), HasSubstr("cuStreamGetId"));
  });
}

TEST(Driver, CanBeOpenedAfterAFailureAtAnyStepOfTheFirstUse) {
  in_child([] {
    // What succeeds once is remembered, so each attempt may fail a later call than k suggests.
    for (std::size_t k = 1;; ++k) {
      const sim::FailingCall failing(k, cudaErrorUnknown);
      try {
        std::ignore = Context::for_device(0);
        break;
      } catch (const CudaError& error) {
        ASSERT_EQ(error.code(), cudaErrorUnknown);
        ASSERT_EQ(cudaPeekAtLastError(), cudaSuccess);
      }
    }
    EXPECT_NE(Context::for_device(0).allocate<int>(1).data(), nullptr);
  });
}

}  // namespace
}  // namespace quarry::test
