#pragma once

#include <optional>
#include <vector>

#include "strategies/pool/stream_caches.hpp"

namespace quarry::detail {

/// Passes free memory from one stream to another: out of a stream's cache, behind a fence, into the
/// shared heap, and out of that as it is needed. So a freed range is not moved again and again.
///
/// It needs the pool's mutex. The `take` methods return a block's start, or 0.
class Handover {
 public:
  using Fences = std::vector<std::shared_ptr<const Fence>>;

  Handover(const Epoch& epoch, StreamCaches& caches, AddressMap& addresses, NodeStore& store,
           WasteRules& rules) noexcept
      : epoch_(epoch), caches_(caches), addresses_(addresses), store_(store), rules_(rules) {}

  /// From the memory that is safe on the request's stream as things are. `tries` as for `cut`.
  [[nodiscard]] std::uintptr_t take_safe(Request& request, std::size_t tries = policy.fit_search);

  /// Whose streams to look at. Looking at another thread's interrupts that thread.
  enum class Threads : std::uint8_t { own, others, all };

  /// Collects what other streams have finished with, until the block fits.
  [[nodiscard]] std::uintptr_t take_finished(Request& request, Threads threads);

  /// From a range of another stream's that fits, and leaves that stream the rest. If `may_wait`,
  /// the request's stream waits for one that is busy.
  [[nodiscard]] std::uintptr_t take_one_range(Request& request, Threads threads, bool may_wait);

  /// Makes the request's stream wait for the next one that has large ranges, and brings them over.
  /// False if no stream has any.
  [[nodiscard]] bool gather_busy(Request& request);

  /// Moves the large ranges that are safe on the request's stream into its own heap, where they
  /// join their neighbours.
  void gather(Request& request);

  /// After `gather`, does the same for the free memory from `address` on, however little it is.
  void gather_at(Request& request, std::uintptr_t address);

  /// From whole free chunks of another class, among the memory that `gather` has made safe.
  [[nodiscard]] std::uintptr_t take_converted(Request& request);

  /// Joins all free memory in the shared heap. The request's stream waits for the others. It needs
  /// the mapping mutex too.
  void merge_all(Request& request);

  /// Empties and retires a few caches whose streams are dead.
  void sweep();

  /// Puts all free memory behind fences, and returns them for the caller to wait for.
  [[nodiscard]] Fences fence_all();

  /// Moves what those fences covered into the shared heap, which is then idle. It needs the mapping
  /// mutex too, and unlocks `lock`, which is of the pool's mutex, while it waits.
  void collect_all(std::unique_lock<Mutex>& lock);

  /// Whether the streams place their small blocks together, as one stream would.
  [[nodiscard]] bool is_sharing() const noexcept {
    return takes_gaps && is_tight && requests_in_a_row_ < policy.report_period;
  }

  [[nodiscard]] Heap& shared() noexcept { return shared_; }

  /// Memory that is safe only after a wait for the whole device.
  [[nodiscard]] Heap& unfenced() noexcept { return unfenced_; }

  bool takes_gaps = false;  ///< Whether the gaps between small blocks are handed over too.
  bool is_tight = false;    ///< Whether the pool is less than `Policy::roomy`.
  std::uint64_t fences = 0;
  std::uint64_t ranges_moved = 0;

 private:
  enum class Found : std::uint8_t { nothing, finished, busy };

  Found collect(StreamCache& cache, bool with_gaps);
  template <class Visit>
  std::uintptr_t visit_others(const Request& request, Threads threads, const Visit& visit);
  std::uintptr_t cut_block(Request& request, Heap& source,
                           std::size_t tries = policy.fit_search) const;
  void wait_for(const Request& request, const Fence& fence) const;
  void wait_for_shared(const Request& request);
  template <class Unlocked>
  void collect_unfenced(const Unlocked& unlocked);

  const Epoch epoch_;
  StreamCaches& caches_;
  AddressMap& addresses_;
  NodeStore& store_;
  WasteRules& rules_;
  StreamCache* last_cache_ = nullptr;  // That of the latest slow allocation,
  std::size_t requests_in_a_row_ = 0;  // and how many it has made.
  Heap shared_{addresses_, store_};
  std::shared_ptr<const Fence> shared_fence_;  // Null unless `merge_all` has added busy memory.
  Heap unfenced_{addresses_, store_};
  Heap awaited_{addresses_, store_};  // What was unfenced when a wait for the device began.
};

}  // namespace quarry::detail
