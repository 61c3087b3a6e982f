#pragma once

#include <cstddef>
#include <limits>
#include <string>
#include <vector>

#include <quarry/detail/export.hpp>

namespace quarry {

/// What a device is and what it can do.
struct DeviceProperties {
  std::string name;             ///< The product name.
  std::size_t total_bytes = 0;  ///< The size of its memory.
  int compute_major = 0;        ///< The compute capability before the point; 0 on the host.
  int compute_minor = 0;        ///< The compute capability after the point.
  int multiprocessors = 0;      ///< Streaming multiprocessors, or the host's hardware threads.
  bool virtual_memory = false;  ///< Whether the `pool` strategy works.
  bool memory_pools = false;    ///< Whether the `async` strategy works.
  bool managed_memory = false;  ///< Whether it has unified memory.
};

/// How full a device is, counting every process that uses it.
struct MemoryInfo {
  std::size_t free_bytes = 0;   ///< What could still be allocated.
  std::size_t total_bytes = 0;  ///< The size of its memory.
};

/// Names a GPU or the host. It is a plain value: whatever first uses it checks that it exists.
class QUARRY_API Device {
 public:
  /// The GPU with this CUDA ordinal.
  constexpr Device(int ordinal) noexcept : ordinal_(ordinal) {}  // NOLINT(*-explicit-*)

  /// Ordinary memory, on which all work is done by the time its call returns.
  [[nodiscard]] static constexpr Device host() noexcept { return host_ordinal; }

  /// The calling thread's current GPU. Throws, and says why, if there is none.
  [[nodiscard]] static Device current();

  /// Every GPU, in order. Empty on a machine without a GPU or without a driver.
  [[nodiscard]] static std::vector<Device> gpus();

  /// Whether this is the host device.
  [[nodiscard]] constexpr bool is_host() const noexcept { return ordinal_ == host_ordinal; }

  /// The CUDA ordinal of a GPU.
  [[nodiscard]] constexpr int ordinal() const noexcept { return ordinal_; }

  /// "device 0", or "the host device".
  [[nodiscard]] std::string to_string() const;

  /// Describes the device. Throws, and says why, if it does not exist.
  [[nodiscard]] DeviceProperties properties() const;

  /// Asks how full the device is now.
  [[nodiscard]] MemoryInfo memory() const;

  /// Whether both name the same device.
  friend constexpr bool operator==(Device a, Device b) noexcept { return a.ordinal_ == b.ordinal_; }

  /// Whether they name different devices.
  friend constexpr bool operator!=(Device a, Device b) noexcept { return !(a == b); }

 private:
  static constexpr int host_ordinal = std::numeric_limits<int>::min();

  int ordinal_;
};

/// Makes a GPU current on this thread until the end of the scope. Does nothing for the host.
class QUARRY_API DeviceGuard {
 public:
  /// Makes `device` current.
  explicit DeviceGuard(Device device);
  ~DeviceGuard();

  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_ = nullptr;
  bool switched_ = false;
};

}  // namespace quarry
