#include "support/biased_lock.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <thread>
#include <vector>

namespace quarry::detail {
namespace {

TEST(BiasedLock, KeepsOthersOutWhileItsFavouriteIsInside) {
  BiasedLock lock;
  for (int turn = 0; turn < 1000; ++turn) const BiasedLock::Guard guard(lock);

  std::atomic<bool> entered{false};
  std::jthread visitor;
  {
    const BiasedLock::Guard guard(lock);
    visitor = std::jthread([&] {
      const std::scoped_lock visit(lock);
      entered = true;
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_FALSE(entered);
  }
  visitor.join();
  EXPECT_TRUE(entered);
}

TEST(BiasedLock, LosesNoUpdateAsItChangesHandsAmongMoreThreadsThanHaveSlots) {
  constexpr int threads = ThreadSlot::capacity + 8;
  constexpr int turns = 3000;
  BiasedLock lock;
  long count = 0;
  std::latch all_have_asked_for_a_slot(threads);
  {
    std::vector<std::jthread> workers(threads);
    for (std::jthread& worker : workers) {
      worker = std::jthread([&] {
        ThreadSlot::mine();
        all_have_asked_for_a_slot.arrive_and_wait();
        for (int turn = 0; turn < turns; ++turn) {
          const BiasedLock::Guard guard(lock);
          ++count;
        }
      });
    }
  }
  EXPECT_EQ(count, long{threads} * turns);
}

}  // namespace
}  // namespace quarry::detail
