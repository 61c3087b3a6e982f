#pragma once

#include <cstddef>
#include <cstdint>

// The test programs replace `operator new`, so that tests can count its calls and make them fail.
namespace quarry::test {

/// How often this thread has called `operator new`.
[[nodiscard]] std::size_t host_allocations();

/// How many blocks from `operator new` are live in the process, the simulator's aside.
[[nodiscard]] std::ptrdiff_t live_host_blocks();

/// Makes this thread's `operator new` throw.
class FailingHostAllocation {
 public:
  enum class Afterwards : std::uint8_t { recovers, stays_exhausted };

  /// Fails the `k`-th allocation from now, counting from 1.
  explicit FailingHostAllocation(std::size_t k, Afterwards afterwards = Afterwards::recovers);
  ~FailingHostAllocation();

  FailingHostAllocation(const FailingHostAllocation&) = delete;
  FailingHostAllocation& operator=(const FailingHostAllocation&) = delete;

  /// Whether that allocation has been reached.
  [[nodiscard]] bool failed() const { return host_allocations() >= first_; }

 private:
  std::size_t first_;
};

/// Keeps a scope's allocations from being counted or failed. The real driver has a heap of its own.
class HostHeapExemption {
 public:
  HostHeapExemption();
  ~HostHeapExemption();

  HostHeapExemption(const HostHeapExemption&) = delete;
  HostHeapExemption& operator=(const HostHeapExemption&) = delete;
};

}  // namespace quarry::test
