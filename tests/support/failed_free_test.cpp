#include <vector>

#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "harness/errors.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

TEST(FailedFree, WritesOneLineHoweverManyFollowAKernelsFault) {
  in_child(
      [] {
        const auto allocator = make_allocator(0, "direct");
        std::vector<void*> blocks(20);
        for (void*& block : blocks) block = allocator->allocate(1000, nullptr);
        sim::set_sticky_error(0);
        for (void* block : blocks) allocator->deallocate(block, 1000, nullptr);
      },
      ::testing::MatchesRegex("[^\n]*could not free device memory[^\n]*\n"));
}

}  // namespace
}  // namespace quarry::test
