#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "platform/stream_state.hpp"
#include "pool/placement/heap.hpp"
#include "support/biased_lock.hpp"
#include "support/log.hpp"
#include "support/mutex.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// The memory freed on one stream. That stream may reuse it at once, and any other only behind a
/// fence or, if the stream is a framework's, after a wait for the device.
struct alignas(thread_spacing) StreamCache {
  static constexpr std::uint64_t no_stream = ~std::uint64_t{0};

  StreamCache(AddressMap& addresses, NodeStore& store) noexcept : heap(addresses, store) {}

  void count_allocation(std::size_t bytes) noexcept {
    count_bytes(static_cast<std::int64_t>(bytes));
    ++allocations;
  }

  void count_free(std::size_t bytes) noexcept {
    count_bytes(-static_cast<std::int64_t>(bytes));
    ++frees;
  }

  /// Takes a freed block, unless it lies in an alias.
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

  /// It needs `lock` or the pool's mutex.
  [[nodiscard]] bool is_frameworks() const noexcept {
    return state != nullptr && state->framework() != nullptr;
  }

  [[nodiscard]] bool has_fenced() const noexcept { return fenced != nullptr && !fenced->empty(); }

  /// Call it when memory that `stream` may still be using enters the heap.
  void note_use(const Epoch& epoch, CUstream stream) noexcept {
    if (state != nullptr || epoch.is_host()) return;
    record_failed = !attempt("mark a free", [&] { unshared_event(epoch)->record(stream); });
  }

  /// A fence behind every use of the heap's memory, or null if none can be had now.
  [[nodiscard]] std::shared_ptr<const Fence> fence(const Epoch& epoch) noexcept {
    if (is_frameworks() || !epoch.alive() || record_failed) return nullptr;
    if (state == nullptr || epoch.is_host()) return event != nullptr ? event : Fence::none();
    std::shared_ptr<const Fence> fence;
    attempt("fence a stream", [&] { fence = state->fence(unshared_event(epoch)); });
    return fence;
  }

  /// All the work that may use the heap's memory.
  [[nodiscard]] PendingWork pending_work(const Epoch& epoch) noexcept {
    return PendingWork(epoch, fence(epoch));
  }

  /// The event to record next. One that memory is waiting for must stay where it is.
  const std::shared_ptr<Fence>& unshared_event(const Epoch& epoch) {
    if (event.use_count() != 1) event = std::make_shared<Fence>(epoch);
    return event;
  }

  // Guarded by `lock`.
  BiasedLock lock;
  std::atomic<std::uint64_t> key{no_stream};
  std::atomic<std::int64_t> live_bytes{0};  ///< Negative if it frees other streams' blocks.
  std::uint64_t allocations = 0;            ///< Since its last report to the pool.
  std::uint64_t frees = 0;
  std::size_t least_fast = 0;          ///< Smaller requests must take the slow path.
  std::shared_ptr<StreamState> state;  ///< Null if the stream records an event at each free.
  std::shared_ptr<Fence> event;
  bool record_failed = false;
  Heap heap;

  // Guarded by the pool's mutex.
  std::unique_ptr<Heap> fenced;  ///< Taken from `heap`, and idle once `fenced_by` has passed.
  std::shared_ptr<const Fence> fenced_by;
  std::size_t taken_bytes = 0;  ///< Since another stream last took from it.
  std::array<std::uintptr_t, class_count> growth_ends{};
  const ThreadSlot* thread = nullptr;  ///< The one that last reported.
  std::size_t frees_since_handover = 0;
  std::uint64_t last_request = 0;  ///< Its number among all on the slow path.
  bool was_used = false;           ///< Since another stream last looked at it.
  unsigned requests = 0;           ///< How many are under way on the slow path.
};

/// An allocation or a free on the slow path. It holds the pool's mutex and its stream's cache.
class Request {
 public:
  Request(std::unique_lock<Mutex> pool_lock, StreamCache& cache, CUstream stream,
          std::size_t size) noexcept
      : cache(cache), stream(stream), size(size), pool_lock_(std::move(pool_lock)) {
    cache.lock.lock();
    ++cache.requests;
  }

  ~Request() {
    --cache.requests;
    cache.lock.unlock();
  }

  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;

  /// Lets other threads go on during `call`.
  template <class Call>
  auto unlocked(const Call& call) {
    cache.lock.unlock();
    pool_lock_.unlock();
    const Rollback relock([&] {
      pool_lock_.lock();
      cache.lock.lock();
    });
    return call();
  }

  /// The stream's own free ranges of the request's class.
  [[nodiscard]] FreeSet& own() const noexcept { return cache.heap.of_class(size_class); }

  /// How much to take for the stream, the block included. It doubles what the stream has taken, so
  /// that a busy stream soon has memory of its own, and a quiet one does not.
  [[nodiscard]] std::size_t run() const noexcept { return std::max(size, cache.taken_bytes); }

  StreamCache& cache;
  CUstream stream;
  const std::size_t size;
  const unsigned size_class = policy.class_of(size);
  /// If the request fails, it is worth trying again once this has finished.
  std::optional<PendingWork> awaited;
  bool has_waited = false;  ///< Whether it is such a later try.

 private:
  std::unique_lock<Mutex> pool_lock_;
};

}  // namespace quarry::detail
