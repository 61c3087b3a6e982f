#include "harness/conformance.hpp"

#include <atomic>
#include <vector>

#include "harness/eventually.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

std::vector<Subject> subjects_anywhere() {
  std::vector<Subject> subjects = subjects_on(0);
  for (const Subject& subject : subjects_on(Device::host())) subjects.push_back(subject);
  return subjects;
}

}  // namespace

Pattern fresh_pattern(void* pointer, std::size_t bytes) {
  static std::atomic<std::uint32_t> count = 1;
  // An odd factor keeps the values distinct, and spreads the difference over all four bytes.
  return {pointer, bytes, count.fetch_add(1, std::memory_order_relaxed) * 0x9E37'79B1U};
}

void Conformance::SetUp() {
  if (!device().is_host()) {
    QUARRY_NEEDS_GPUS(1);
    ok(cudaSetDevice(device().ordinal()));
    cudaGetLastError();
  }
  expect_no_leaks_ = leak_check();
  stream_ = new_stream();
  remake({});
}

void Conformance::TearDown() {
  if (!stream_) return;
  EXPECT_EQ(mismatches(device()), 0U);
  if (!device().is_host()) {
    EXPECT_EQ(cudaGetLastError(), cudaSuccess);
    EXPECT_EQ(current_device(), device().ordinal());
  }
  if (allocator && !HasFailure()) {
    EXPECT_EQ(stats().live_bytes, 0U);
    EXPECT_EQ(stats().allocations, stats().deallocations);
    EXPECT_TRUE(trims_to_nothing()) << stats().reserved_bytes << " bytes stay reserved";
  }
  allocator.reset();
  stream_.reset();
  expect_no_leaks_();
}

void Conformance::remake(std::string_view options) { allocator = subject().make(options); }

Context Conformance::new_context() const {
  Context context = Context::create(device(), stream());
  context.set_allocator(allocator);
  return context;
}

Pattern Conformance::take(std::size_t bytes, StreamRef on) const {
  return fresh_pattern(allocator->allocate(bytes, on), bytes);
}

void Conformance::give(const Pattern& block, StreamRef on) const {
  allocator->deallocate(block.pointer, block.bytes, on);
}

void Conformance::use_briefly(std::size_t bytes, StreamRef on) const {
  const Pattern block = take(bytes, on);
  write(device(), on, block);
  check(device(), on, block);
  give(block, on);
}

void Conformance::allow_leak(const void* block) {
  expect_no_leaks_ = [] {};
  static auto* const reachable = new std::vector<const void*>;  // Where LeakSanitizer finds it.
  reachable->push_back(block);
}

bool Conformance::trims_to_nothing() const {
  return eventually([&] {
    allocator->trim();
    return stats().reserved_bytes == 0;
  });
}

INSTANTIATE_TEST_SUITE_P(, EveryStrategy, ::testing::ValuesIn(subjects_anywhere()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, EveryGpuStrategy, ::testing::ValuesIn(subjects_on(0)),
                         ::testing::PrintToStringParamName());

}  // namespace quarry::test
