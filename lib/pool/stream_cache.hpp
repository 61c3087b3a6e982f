#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "pool/arena.hpp"
#include "pool/pending_frees.hpp"
#include "support/biased_lock.hpp"

namespace quarry::detail {

/// The memory of one arena that was freed on one stream. That stream may reuse it at once, and any
/// other once its `pending_work` has finished.
struct alignas(thread_spacing) StreamCache {
  static constexpr std::uint64_t no_stream = ~std::uint64_t{0};

  /// The most allocations that a cache serves before it reports its counts to the pool.
  static constexpr std::size_t report_period = 1024;

  StreamCache(Arena& arena, const AddressMap& addresses, NodeStore& store) noexcept
      : heap(addresses, store, arena.number), arena(arena) {}

  void count_allocation(std::size_t bytes) noexcept {
    count_bytes(static_cast<std::int64_t>(bytes));
    ++allocations;
  }

  void count_free(std::size_t bytes) noexcept {
    count_bytes(-static_cast<std::int64_t>(bytes));
    ++frees;
  }

  /// Takes a freed block, unless it lies in an alias or another arena.
  [[nodiscard]] bool put(Range block) noexcept {
    if (!heap.put_block(block)) return false;
    count_free(block.size);
    return true;
  }

  /// Counts a change in the size of a live block.
  void count_bytes(std::int64_t bytes) noexcept {
    live_bytes.store(live_bytes.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
  }

  /// Whether its `Stream` is destroyed. That cannot be known of a bare stream.
  [[nodiscard]] bool has_ended() const noexcept { return state != nullptr && state->ended(); }

  /// False for a framework's stream, whose blocks any stream may still be using. It needs `lock` or
  /// the pool's mutex.
  [[nodiscard]] bool has_fences() const noexcept {
    return state == nullptr || state->framework() == nullptr;
  }

  /// Other threads cannot reach a bare stream. On a blocking one, a later event would also come
  /// behind what the legacy stream has been given since.
  [[nodiscard]] bool records_each_free() const noexcept {
    return state == nullptr || state->is_blocking();
  }

  [[nodiscard]] bool has_sealed() const noexcept {
    return sealed != nullptr && !sealed->heap.empty();
  }

  /// Null if it has no sealed memory.
  [[nodiscard]] Heap* sealed_heap() const noexcept {
    return has_sealed() ? &sealed->heap : nullptr;
  }

  /// A stream shares once its gaps have gone to the idle heap. The few ranges that it gets from
  /// then on are poor fits, so its small blocks go where they fit best in both heaps.
  void set_sharing(bool shares) noexcept {
    is_sharing = shares;
    frees_when_shared = reported_frees;
    open_fast_path();
  }

  /// Sends its next request down the slow path, which then opens the fast one again.
  void close_fast_path() noexcept { least_fast = FreeSet::all; }
  void open_fast_path() noexcept {
    if (!arena.allows_fast_path()) return close_fast_path();
    least_fast = is_sharing ? policy.largest_block[0] + 1 : 0;
  }

  /// Call it for memory that enters the heap while its stream may be using it, and then `note_use`.
  /// After many calls in a row, it calls that itself.
  void note_busy(const Epoch& epoch, CUstream stream, Range homes) noexcept {
    if (pending_frees == nullptr) return;
    if (pending_frees->is_full()) note_use(epoch, stream);
    pending_frees->add(homes);
  }

  /// Covers the work that `stream` has on that memory so far.
  void note_use(const Epoch& epoch, CUstream stream) noexcept;

  /// Makes `stream` wait for another's `work`, which has a fence. The `homes` that this covers may
  /// then enter the heap, for a block of `needed_bytes`.
  void wait_to_take(const Epoch& epoch, CUstream stream, const PendingWork& work,
                    std::vector<Range> homes, std::size_t needed_bytes);

  /// Call it for chunks that have new `homes`. Their `last_use`, which is from `pending_work`, may
  /// still be at their old addresses.
  void note_move(const Epoch& epoch, Range homes, const PendingWork& last_use) noexcept;

  /// All the work that may use the heap's memory: that behind a fence or, if none can be had now,
  /// all the device's.
  [[nodiscard]] PendingWork pending_work(const Epoch& epoch) noexcept;

  /// Whether work on an earlier block may still use some of `homes`. It needs `pending_frees`.
  [[nodiscard]] bool is_busy(Range homes, const Epoch& epoch) noexcept;

  // Guarded by `lock`.
  BiasedLock lock;
  std::atomic<std::uint64_t> key{no_stream};
  std::atomic<std::int64_t> live_bytes{0};  ///< Negative if it frees other streams' blocks.
  std::uint64_t allocations = 0;            ///< Since its last report to the pool.
  std::uint64_t frees = 0;
  std::size_t least_fast = 0;          ///< Smaller requests must take the slow path.
  std::shared_ptr<StreamState> state;  ///< Null for a bare stream and the legacy one.
  std::shared_ptr<Fence> event;
  bool has_unmarked_free = false;               ///< Whether the last free could not record `event`.
  std::unique_ptr<PendingFrees> pending_frees;  ///< Only where `cudaFreeAsync` may free blocks.
  std::atomic<std::size_t> fenced_frees{0};     ///< Since `make_room_for_frees_of` it.
  Heap heap;

  /// What it cost another stream to take memory from this one.
  struct Loss {
    Effort effort;
    double amount;
  };

  // Guarded by the pool's mutex.
  Arena& arena;
  std::unique_ptr<SealedHeap> sealed;  ///< Taken from `heap`. Its own stream may still use it.
  std::optional<Loss> loss;            ///< The latest, until this stream needs memory again.
  std::size_t taken_bytes = 0;         ///< Since another stream last took from it.
  const ThreadSlot* thread = nullptr;  ///< The one that last reported.
  std::uint64_t last_request = 0;      ///< Its number among all on the slow path.
  std::uint64_t reported_frees = 0;
  std::uint64_t frees_when_shared = 0;  ///< Those at the latest `set_sharing`.
  /// How its memory was last searched for what is idle. Empty if more may have come since.
  std::optional<Gaps> last_search;
  bool is_sharing = false;
  bool was_used = false;  ///< Since another stream last looked at it.
  unsigned requests = 0;  ///< How many are under way on the slow path.

 private:
  void fence_if_needed(const Epoch& epoch) noexcept;
  const std::shared_ptr<Fence>& unshared_event(const Epoch& epoch);
  [[nodiscard]] std::shared_ptr<const Fence> new_fence(const Epoch& epoch) noexcept;
  [[nodiscard]] bool frees_are_over() const noexcept;
  void fence_pending_frees(std::shared_ptr<const Fence> fence) const noexcept;
};

}  // namespace quarry::detail
