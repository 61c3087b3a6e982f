#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <quarry/stream.hpp>

namespace quarry::tools {

/// A block of memory, aligned to 8 bytes, and the number from which its unique pattern is computed.
struct PatternBlock {
  void* pointer;
  std::size_t bytes;
  std::uint64_t number;
};

/// Queues work that writes the block's pattern over all of it.
void write_pattern(const PatternBlock& block, const Stream& stream);

/// Compares blocks with their patterns, on any streams of one device, and keeps the outcome on that
/// device until it is asked for.
class PatternChecker {
 public:
  explicit PatternChecker(Device device);

  /// Queues the comparison of every byte.
  void check(const PatternBlock& block, const Stream& stream);

  /// Waits for the device, and returns the lowest number of a block that differed.
  [[nodiscard]] std::optional<std::uint64_t> first_damaged() const;

 private:
  static constexpr std::uint64_t none = ~std::uint64_t{0};

  struct CudaFree {
    void operator()(void* pointer) const noexcept;
  };

  Device device_;
  std::uint64_t on_host_ = none;
  std::unique_ptr<void, CudaFree> on_gpu_;  // Not from Quarry, which is the thing under test.
};

}  // namespace quarry::tools
