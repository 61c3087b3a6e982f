#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>

#include "platform/stream_state.hpp"
#include "strategies/pool/heap.hpp"
#include "support/biased_lock.hpp"

namespace quarry::detail {

/// The memory freed on one stream. That stream may reuse it at once; anyone else must first get
/// behind a fence.
struct alignas(thread_spacing) Shard {
  static constexpr std::uint64_t no_stream = ~std::uint64_t{0};

  explicit Shard(NodeStore& store) noexcept : heap(store) {}

  /// Keeps `fence` true after memory that `stream` may still be using has entered the heap.
  void note_free(const Epoch& epoch, CUstream stream) noexcept {
    if (state == nullptr) [[unlikely]] {
      record_bare(epoch, stream);
    }
  }

  /// A fence behind every use of the heap's memory, or null if none can be had now.
  [[nodiscard]] std::shared_ptr<const Fence> fence() noexcept;

  /// Whether its `Stream` is gone. A bare stream never says.
  [[nodiscard]] bool ended() const noexcept { return state != nullptr && state->ended(); }

  /// Whether it has ended, or done nothing since it was last visited.
  [[nodiscard]] bool dormant() const noexcept {
    return operations == operations_when_visited || ended();
  }

  [[nodiscard]] std::size_t parked_bytes() const noexcept {
    return parked != nullptr ? parked->bytes() : 0;
  }

  /// Moves the parked memory back into the heap.
  void unpark() noexcept {
    if (parked != nullptr) parked->move_all_to(heap);
  }

  /// Moves all its memory, parked or not, into `other`.
  void surrender_to(Heap& other) noexcept {
    unpark();
    heap.move_all_to(other);
  }

  /// Makes the shard, which is empty, ready for another stream.
  void reset() noexcept;

  // Guarded by `lock`.
  BiasedLock lock;
  std::atomic<std::uint64_t> key{no_stream};
  std::uint64_t operations = 0;
  std::shared_ptr<StreamState> state;  ///< Null for a bare stream, which is fenced at each free.
  Heap heap;

  // Guarded by the pool's mutex.
  std::unique_ptr<Heap> parked;  ///< Taken from the heap, and idle once `parked_fence` has passed.
  std::shared_ptr<const Fence> parked_fence;
  std::uint64_t operations_when_visited = 0;
  std::uint64_t operations_when_robbed = 0;
  std::uint64_t grievance = 0;  ///< Rises with each robbery that soon follows another.
  const ThreadSlot* last_user = nullptr;
  std::chrono::steady_clock::time_point robbed_at;

 private:
  void record_bare(const Epoch& epoch, CUstream stream) noexcept;

  std::shared_ptr<Fence> last_free_;
  bool last_free_is_lent_ = false;
  bool last_free_failed_ = false;
};

}  // namespace quarry::detail
