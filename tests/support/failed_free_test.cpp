#include <cuda_runtime_api.h>

#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "harness/errors.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

TEST(FailedFree, WritesOneLineByDefault) {
  in_child(
      [] {
        const auto allocator = make_allocator(0, "direct");
        void* block = allocator->allocate(1000, nullptr);
        cudaFree(block);
        const sim::ExpectedViolations double_free;
        allocator->deallocate(block, 1000, nullptr);
      },
      ::testing::MatchesRegex("[^\n]*could not free device memory[^\n]*\n"));
}

}  // namespace
}  // namespace quarry::test
