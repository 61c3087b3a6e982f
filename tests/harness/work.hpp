#pragma once

#include <driver_types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>

#include <quarry/device.hpp>

#include "harness/cuda.hpp"

// Work for tests to queue: kernels on a real GPU, pending work on the simulator, and plain loops on
// the host device. None of it changes the current device or the pending error.
namespace quarry::test {

/// A range of memory, and the four bytes that it should repeat.
struct Pattern {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  std::uint32_t value = 0;
};

/// A delay long enough for the host to make many calls, even ones that grow a pool.
inline constexpr std::chrono::milliseconds slowly{20};

/// The most patterns that one kernel takes.
inline constexpr std::size_t max_patterns = 48;

/// Queues a kernel that idles for `delay` and then writes the patterns.
void write(Device device, cudaStream_t stream, std::span<const Pattern> patterns,
           std::chrono::microseconds delay = {});

/// Queues a kernel that idles for `delay` and then adds what it finds wrong to `mismatches`.
void check(Device device, cudaStream_t stream, std::span<const Pattern> patterns,
           std::chrono::microseconds delay = {});

inline void write(Device device, cudaStream_t stream, const Pattern& pattern,
                  std::chrono::microseconds delay = {}) {
  write(device, stream, {&pattern, 1}, delay);
}

inline void check(Device device, cudaStream_t stream, const Pattern& pattern,
                  std::chrono::microseconds delay = {}) {
  check(device, stream, {&pattern, 1}, delay);
}

/// Waits for the whole device. Returns zero if every check since the last call passed.
[[nodiscard]] std::uint64_t mismatches(Device device);

/// Checks one pattern, and waits for the whole device.
[[nodiscard]] inline bool holds(Device device, cudaStream_t stream, const Pattern& pattern) {
  check(device, stream, pattern);
  return mismatches(device) == 0;
}

/// Waits for the whole device.
void drain(Device device);

/// Keeps a stream of the current GPU busy during its life. A call that waits for the stream still
/// returns: at once on the simulator, after a time-out on a real GPU.
class Busy {
 public:
  explicit Busy(cudaStream_t stream);
  ~Busy();

  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;

  /// Whether nothing has waited for the stream yet.
  [[nodiscard]] bool still() const;

 private:
  std::uint32_t gate_;
  RawEvent passed_;
};

}  // namespace quarry::test
