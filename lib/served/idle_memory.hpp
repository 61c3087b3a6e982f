#pragma once

// What a program has freed with `cudaFree` or `cudaFreeAsync` is natively free for other processes.
// So a thread for each GPU gives it back once it has lain idle for a moment.

#include <mutex>

#include "served/gpus.hpp"

namespace quarry::detail::served {

/// Gives back what has been kept beyond what the driver would keep. It waits for no work.
void give_back(ServedGpu& gpu, Idle which);

void start_watching(ServedGpu& gpu) noexcept;

/// Call it before the GPU's cache can have such memory.
inline void watch_idle_memory(ServedGpu& gpu) noexcept {
  if (!gpu.is_watched.load(std::memory_order_relaxed)) start_watching(gpu);
}

/// While the result lives, the GPU's thread gives nothing back and makes no CUDA call.
[[nodiscard]] std::unique_lock<std::timed_mutex> pause_watching(Device device);

}  // namespace quarry::detail::served
