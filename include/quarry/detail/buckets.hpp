#pragma once

#include <atomic>
#include <cstddef>

#include <quarry/context.hpp>
#include <quarry/detail/export.hpp>

namespace quarry::detail {

/// Raw blocks under the rule of moderngpu's own allocator. A free waits for nothing, and this
/// object's next request of about that size may get the block at once. Any other request, and an
/// unmap, gets it only behind all the work that the device had at the free. Thread-safe.
class QUARRY_API Buckets {
 public:
  explicit Buckets(Device device) noexcept;

  /// Waits for the device, as the original's `cudaFree` of its cache does.
  ~Buckets();

  Buckets(const Buckets&) = delete;
  Buckets& operator=(const Buckets&) = delete;

  /// A block from `context`'s allocator, for `free_raw_later`.
  [[nodiscard]] void* allocate(const Context& context, std::size_t bytes);

 private:
  Device device_;
  std::size_t number_;  // No other object that exists has it.
  std::atomic<bool> was_used_{false};
};

}  // namespace quarry::detail
