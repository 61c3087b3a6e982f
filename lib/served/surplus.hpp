#pragma once

// At each wait, the driver gives back what its pool has beyond the release threshold. Quarry keeps
// as much more as the `IdleAllowance`, for a moment. That is the surplus.

#include <atomic>
#include <cstddef>

#include "requests/driver_blocks.hpp"

namespace quarry::detail::served {

struct ServedGpu;

/// Follows the blocks of `cudaMallocAsync` on one GPU. Thread-safe, and it never waits for the GPU.
class Surplus {
 public:
  /// The pool has taken `grown_bytes` from the device for the block.
  void note_allocation(std::size_t bytes, std::size_t grown_bytes, const ServedGpu& gpu) noexcept;

  void note_free(std::size_t bytes) noexcept {
    live_bytes_ -= bytes;
    if (!has_changed_.load(std::memory_order_relaxed)) has_changed_ = true;
  }

  void note_new_threshold() noexcept { has_changed_ = true; }

  /// The live blocks stay in the old pool.
  void note_reset() noexcept { elsewhere_bytes_ = live_bytes_.load(); }

  /// Call it when the program has waited for a stream or an event, which may be any GPU's.
  static void note_wait() noexcept;

  /// Call it before the program records an event. A wait for that must find the memory that was
  /// freed before it idle, whatever its streams have been given since.
  static void note_event() noexcept;

  /// Gives back what a wait has left, unless the program has needed it since.
  void release(Idle which, ServedGpu& gpu);

  /// As `cudaMemPoolTrimTo`.
  void trim_to(std::size_t kept_bytes, ServedGpu& gpu);

  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_bytes_; }

  /// The highest of those, for the pool's attributes.
  std::atomic<std::size_t> peak_bytes{0};

 private:
  template <void (Surplus::*Step)(ServedGpu&)>
  static void on_each_gpu() noexcept;
  void after_wait(ServedGpu& gpu);
  void before_event(ServedGpu& gpu);
  [[nodiscard]] std::size_t bytes_beyond(std::size_t needed_bytes, const ServedGpu& gpu) const;
  bool give_back(std::size_t most_bytes, std::size_t kept_idle_bytes, ServedGpu& gpu);

  std::atomic<std::size_t> live_bytes_{0};
  std::atomic<std::size_t> elsewhere_bytes_{0};
  std::atomic<std::size_t> peak_since_wait_{0};
  std::atomic<std::size_t> peak_since_fence_{0};  // Since an event last had the frees fenced.
  std::atomic<std::size_t> peak_in_period_{0};    // Up to that wait, in this period of the watch.

  // What the pool has taken from the device for these blocks, and not given back. The rest of its
  // memory is for `initial` or for Quarry's own API, and stays.
  std::atomic<std::size_t> grown_bytes_{0};

  std::atomic<bool> has_changed_{false};         // There may be more surplus than at the last wait.
  std::atomic<bool> has_grown_{false};           // The pool has grown since that wait.
  std::atomic<bool> is_due_{false};              // A wait has left some surplus.
  std::atomic<std::size_t> most_idle_bytes_{0};  // 0 until it has been worked out.
};

}  // namespace quarry::detail::served
