#pragma once

// What Quarry uses of NVML. The library comes with the driver, but its header is in a package that
// a toolkit may lack.

#include <cstdint>

namespace quarry::detail::nvml {

inline constexpr const char* library_name = "libnvidia-ml.so.1";

using Status = int;
inline constexpr Status success = 0;

/// `nvmlProcessInfo_t`
struct Process {
  unsigned id = 0;
  std::uint64_t used_bytes = 0;  ///< The highest value, if it is not known.
  unsigned gpu_instance = 0;
  unsigned compute_instance = 0;
};

/// `nvmlMemory_v2_t`
struct Memory {
  unsigned version = sizeof(Memory) | (2U << 24U);
  std::uint64_t total_bytes = 0;
  std::uint64_t drivers_bytes = 0;
  std::uint64_t free_bytes = 0;
  std::uint64_t used_bytes = 0;
};

using Init = Status();
using FindGpu = Status(const char* uuid, void** gpu);
using GetMemory = Status(void* gpu, Memory* memory);

/// Lists the processes that have a CUDA context. It fails if there are more than `count`.
using ListProcesses = Status(void* gpu, unsigned* count, Process* processes);

}  // namespace quarry::detail::nvml
