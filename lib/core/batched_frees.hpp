#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/strategy_calls.hpp"
#include "support/arithmetic.hpp"
#include "support/biased_lock.hpp"

namespace quarry::detail {

/// Frees blocks that work on any stream may still use, with one wait for the device for many of
/// them. Thread-safe.
class BatchedFrees {
 public:
  explicit BatchedFrees(StrategyCalls& strategy) noexcept : strategy_(strategy) {}

  /// Adds a block to the batch, and frees the batch if it is full. False if it could not be added.
  [[nodiscard]] bool add(StrategyBlock block) noexcept;

  /// Waits for the device, if the batch has any blocks, and frees them. Returns whether it had.
  bool flush() noexcept;

  /// Like `detail::wait_for_device`, but 20 times quicker from the second call until `trim`.
  void wait_for_device();

  /// Gives back the byte that made the waits quick.
  void trim() noexcept;

 private:
  /// A wait leaves the device idle for some 10 µs. These bound the memory that is spent to avoid
  /// it.
  static constexpr std::size_t most_blocks = 512;
  static constexpr std::size_t most_bytes = 64 * mib;

  StrategyCalls& strategy_;
  BiasedLock lock_;
  std::vector<StrategyBlock> blocks_;
  std::size_t bytes_ = 0;
  std::shared_ptr<void> kept_byte_;
};

}  // namespace quarry::detail
