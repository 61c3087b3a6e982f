#pragma once

// What a program has freed with `cudaFree` or `cudaFreeAsync` is natively free for other processes.
// So a thread for each GPU gives it back once it has lain idle for a moment, and sets the GPU's
// `IdleAllowance` by whether it has other processes.

#include <mutex>

#include "requests/idle_allowance.hpp"
#include "served/gpus.hpp"

namespace quarry::detail::served {

/// Gives back what has been kept beyond what the driver would keep. It waits for no work.
void give_back(ServedGpu& gpu, Idle which);

void start_watching(ServedGpu& gpu) noexcept;
void ask_for_large_allowance(Device device) noexcept;

/// Call it before the GPU's cache can have such memory.
inline void watch_idle_memory(ServedGpu& gpu) noexcept {
  if (!gpu.is_watched.load(std::memory_order_relaxed)) start_watching(gpu);
}

/// Call it for each request. Only a program that allocates again has a use for what it has freed.
inline void note_request(Device device) noexcept {
  if (IdleAllowance::of(device.ordinal()).was_too_small.load(std::memory_order_relaxed)) {
    ask_for_large_allowance(device);
  }
}

/// While the result lives, the GPU's thread gives nothing back and makes no CUDA call.
[[nodiscard]] std::unique_lock<std::timed_mutex> pause_watching(Device device);

}  // namespace quarry::detail::served
