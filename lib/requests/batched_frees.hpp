#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "requests/strategy_calls.hpp"
#include "support/arithmetic.hpp"
#include "support/biased_lock.hpp"

namespace quarry::detail {

/// When the free of a block that any stream may use waits for the device.
enum class DeviceWait : std::uint8_t {
  now,
  if_batch_is_full,
  later,  ///< In the caller's next `flush_if_full`.
};

/// Frees blocks that work on any stream may still use, with one wait for the device for many of
/// them. Thread-safe.
class BatchedFrees {
 public:
  explicit BatchedFrees(StrategyCalls& strategy) noexcept : strategy_(strategy) {}

  /// A wait leaves the device idle for some 10 µs. This bounds the memory that is spent to avoid
  /// it.
  [[nodiscard]] static bool fill_a_batch(std::size_t blocks, std::size_t bytes) noexcept {
    return blocks >= 512 || bytes >= 64 * mib;
  }

  /// Adds a block to the batch. False if it could not be added.
  [[nodiscard]] bool add(StrategyBlock block) noexcept;

  void flush_if_full() noexcept;

  /// Waits for the device, if the batch has any blocks, and frees them. Returns whether it had.
  bool flush() noexcept;

  /// Like `detail::wait_for_device`, but 20 times quicker from the second call until `trim`.
  void wait_for_device();

  /// Gives back the byte that made the waits quick.
  void trim() noexcept;

 private:
  StrategyCalls& strategy_;
  BiasedLock lock_;
  std::vector<StrategyBlock> blocks_;
  std::atomic<std::size_t> bytes_{0};  // Written under the lock.
  std::shared_ptr<void> kept_byte_;
};

}  // namespace quarry::detail
