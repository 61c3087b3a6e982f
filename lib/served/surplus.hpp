#pragma once

// At each wait, the driver gives back what its pool has beyond the release threshold. Quarry keeps
// as much more as the `idle_allowance`, for a moment. That is the surplus.

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "requests/strategy_calls.hpp"

namespace quarry::detail::served {

struct ServedGpu;

/// Follows the blocks of `cudaMallocAsync` on one GPU. Thread-safe, and it never waits for the GPU.
class Surplus {
 public:
  void note_allocation(std::size_t bytes) noexcept;

  /// The `pool` has taken `bytes` from the device for such a block.
  void note_growth(std::size_t bytes, const StrategyCalls& pool, const ServedGpu& gpu) noexcept;

  void note_free(std::size_t bytes) noexcept {
    live_bytes_ -= bytes;
    if (!has_changed_.load(std::memory_order_relaxed)) has_changed_ = true;
  }

  void note_new_threshold() noexcept { has_changed_ = true; }

  /// The live blocks stay in the old pool.
  void note_reset() noexcept {
    const std::scoped_lock lock(counting_);
    elsewhere_bytes_ = live_bytes_.load();
    grown_bytes_ = 0;
  }

  void note_free_elsewhere(std::size_t bytes) noexcept {
    live_bytes_ -= bytes;
    elsewhere_bytes_ -= std::min(bytes, elsewhere_bytes_.load());
  }

  /// Call it when the program has waited for a stream or an event, which may be any GPU's.
  static void note_wait() noexcept;

  /// Gives back what a wait has left, unless the program has needed it since.
  void release(Idle which, ServedGpu& gpu, const Epoch& epoch);

  /// As `cudaMemPoolTrimTo`.
  void trim_to(std::size_t kept_bytes, ServedGpu& gpu);

  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_bytes_; }

  /// The size that the driver's default pool would have: the live blocks, their gaps, and the idle
  /// memory that its threshold keeps, or that no wait has come for yet.
  [[nodiscard]] std::size_t reserved_bytes(const ServedGpu& gpu);

  // Programs add that pool's unused memory to the free memory, so no byte may be in both answers.
  // Idle memory counts as free until the program has asked for the pool's size.

  [[nodiscard]] std::size_t report_reserved(const ServedGpu& gpu);

  /// How much of the allocator's `idle_bytes` counts as free.
  [[nodiscard]] std::size_t report_free(std::size_t idle_bytes, const ServedGpu& gpu);

  // For the default pool's attributes.
  std::atomic<std::size_t> most_used_bytes{0};
  std::atomic<std::size_t> most_reserved_bytes{0};

 private:
  /// The idle memory that the pool has for these blocks.
  struct IdleParts {
    std::size_t in_default_pool = 0;  ///< What that would have too.
    std::size_t beyond = 0;
  };

  void after_wait(ServedGpu& gpu);
  [[nodiscard]] IdleParts idle_parts(const ServedGpu& gpu);
  [[nodiscard]] std::size_t size_to_keep(std::size_t needed_bytes, const ServedGpu& gpu,
                                         const Epoch& epoch) const;
  bool give_back(std::size_t kept_bytes, std::size_t kept_idle_bytes, ServedGpu& gpu);
  std::size_t recount(const StrategyCalls& pool, std::size_t added = 0);

  std::atomic<std::size_t> live_bytes_{0};
  std::atomic<std::size_t> elsewhere_bytes_{0};
  std::atomic<std::size_t> peak_since_wait_{0};
  std::atomic<std::size_t> peak_in_period_{0};  // Up to that wait, in this period of the watch.

  // What the pool has taken from the device for these blocks, and not given back. The rest of its
  // memory is for `initial` or for Quarry's own API, and stays. After a trim, it is too high until
  // the next `recount`.
  std::atomic<std::size_t> grown_bytes_{0};
  Mutex counting_;  // Held while that changes.

  std::atomic<bool> has_changed_{false};         // There may be more surplus than at the last wait.
  std::atomic<bool> is_due_{false};              // A wait has left some surplus.
  std::atomic<std::size_t> most_idle_bytes_{0};  // 0 until it has been worked out.

  std::atomic<bool> has_reported_reserved_{false};
  std::atomic<std::size_t> reported_as_free_{0};  // Of `in_default_pool`, since the last request.
};

}  // namespace quarry::detail::served
