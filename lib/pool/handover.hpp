#pragma once

#include <optional>
#include <vector>

#include "pool/stream_caches.hpp"

namespace quarry::detail {

/// Passes free memory from one stream to another: out of a stream's cache, behind a fence, into the
/// shared heap, and out of that as it is needed. So a freed range is not moved again and again.
///
/// It never makes the host wait. It needs the pool's mutex. The `take` methods return a block's
/// start, or 0.
class Handover {
 public:
  Handover(const Epoch& epoch, StreamCaches& caches, AddressMap& addresses, NodeStore& store,
           WasteRules& rules) noexcept
      : epoch_(epoch), caches_(caches), addresses_(addresses), store_(store), rules_(rules) {}

  /// From the memory that is safe on the request's stream as things are. `tries` as for `cut`.
  [[nodiscard]] std::uintptr_t take_safe(Request& request, std::size_t tries = policy.fit_search);

  /// Whose streams to look at. Looking at another thread's interrupts that thread.
  enum class Threads : std::uint8_t { own, others, all };

  /// Collects what other streams have finished with, until the block fits.
  [[nodiscard]] std::uintptr_t take_finished(Request& request, Threads threads);

  /// Whether the request's stream may be made to wait, on the device, for busy ones.
  enum class Waiting : bool { never, allowed };

  /// From a range of another stream's that fits, and leaves that stream the rest.
  [[nodiscard]] std::uintptr_t take_one_range(Request& request, Threads threads, Waiting waiting);

  /// Makes the large ranges of the next stream that has some safe on the request's stream. False if
  /// there is no such stream.
  [[nodiscard]] bool gather_next_stream(Request& request, Waiting waiting);

  /// Moves the large ranges that are safe on the request's stream into its own heap, where they
  /// join their neighbours.
  void gather(Request& request);

  /// After `gather`, does the same for the free memory from `address` on, however little it is.
  void gather_at(Request& request, std::uintptr_t address);

  /// From whole free chunks of another class, among the memory that `gather` has made safe.
  [[nodiscard]] std::uintptr_t take_converted(Request& request);

  /// Joins all the free memory that is idle, or that the request's stream can be made to wait for.
  void merge_all(Request& request, Waiting waiting);

  /// Takes the free memory that `merge_all` had to leave, and has the request await it.
  void await_the_rest(Request& request, Waiting waiting);

  /// Empties and retires a few caches whose streams are dead.
  void sweep();

  /// Takes all free memory from the streams, and returns its work for the caller to wait for.
  [[nodiscard]] std::vector<PendingWork> fence_all();

  /// Adds the work that the `unfenced` memory still waits for, if there is any.
  void list_unfenced_work(std::vector<PendingWork>& pending);

  /// Moves the memory whose work has finished since then into the shared heap.
  void collect_all();

  /// Whether the streams place their small blocks together, as one stream would.
  [[nodiscard]] bool is_sharing() const noexcept {
    return takes_gaps && is_tight && requests_in_a_row_ < policy.report_period;
  }

  /// Memory that no work uses.
  [[nodiscard]] Heap& shared() noexcept { return shared_; }

  /// The heap to add memory to that is safe only after a wait for the device from now on.
  [[nodiscard]] Heap& unfenced() noexcept;

  bool takes_gaps = false;  ///< Whether the gaps between small blocks are handed over too.
  bool is_tight = false;    ///< Whether the pool is less than `Policy::roomy`.
  std::uint64_t fences = 0;
  std::uint64_t ranges_moved = 0;
  std::uint64_t stream_waits = 0;

 private:
  enum class Found : std::uint8_t { nothing, finished, busy };

  Found collect(StreamCache& cache, bool with_gaps);
  template <class Visit>
  std::uintptr_t visit_others(const Request& request, Threads threads, const Visit& visit);
  std::uintptr_t cut_block(Request& request, Heap& source,
                           std::size_t tries = policy.fit_search) const;
  void wait_for(const Request& request, const Fence& fence);
  void collect_unfenced() noexcept;

  const Epoch epoch_;
  StreamCaches& caches_;
  AddressMap& addresses_;
  NodeStore& store_;
  WasteRules& rules_;
  StreamCache* last_cache_ = nullptr;  // That of the latest slow allocation,
  std::size_t requests_in_a_row_ = 0;  // and how many it has made.
  Heap shared_{addresses_, store_};
  Heap unfenced_{addresses_, store_};
  PendingWork unfenced_work_;  // All that the device had when `unfenced_` last got memory.
};

}  // namespace quarry::detail
