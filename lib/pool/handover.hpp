#pragma once

#include <optional>
#include <vector>

#include "accounting/reserved_counter.hpp"
#include "pool/placement/holes.hpp"
#include "pool/request.hpp"
#include "pool/stream_caches.hpp"

namespace quarry::detail {

/// Passes free memory from one stream to another: out of a stream's cache, behind a fence, into its
/// arena's idle heap, and out of that as it is needed. So a freed range is not moved again and
/// again.
///
/// It never makes the host wait. It needs the pool's mutex. The `take` methods return a block's
/// start, or 0.
class Handover {
 public:
  Handover(const Epoch& epoch, Arenas& arenas, StreamCaches& caches, AddressMap& addresses,
           NodeStore& store, const ReservedCounter& reserved) noexcept
      : epoch_(epoch),
        arenas_(arenas),
        caches_(caches),
        addresses_(addresses),
        store_(store),
        reserved_(reserved) {}

  /// Call it before a request looks for memory. While one thread's streams take turns, with no work
  /// side by side, it gives each all the idle memory for its turn. They then place their blocks as
  /// one stream would, and a loop has the same layout in each round.
  void pass_turn(Request& request, bool is_allowed);

  [[nodiscard]] bool has_the_turn(const StreamCache& cache) const noexcept {
    return &cache == has_the_turn_;
  }

  /// From one range of the memory that is safe on the request's stream as things are.
  [[nodiscard]] std::uintptr_t take_safe(Request& request, std::size_t tries = usual_tries);

  /// The same from a range of any class, although the block then pins a chunk not of its size.
  [[nodiscard]] std::uintptr_t take_from_any_class(Request& request);

  /// All the memory that is safe on the request's stream, with even the smallest ranges that lie
  /// beside `edges`.
  [[nodiscard]] Holes holes(Request& request, const Holes::Foreign& foreign,
                            std::span<const std::uintptr_t> edges = {});

  /// Whose streams to look at. Looking at another thread's interrupts that thread.
  enum class Threads : std::uint8_t { own, others, all };

  /// Collects what other streams have finished with, until the block fits.
  [[nodiscard]] std::uintptr_t take_finished(Request& request, Threads threads, Gaps gaps);

  /// Collects what the request's own stream has finished with.
  void collect_own(Request& request, Gaps gaps) { collect(request.cache, gaps); }

  /// Whether the request's stream may be made to wait, on the device, for busy ones.
  enum class Waits : bool { never, allowed };

  /// From a range of another stream's that fits, and leaves that stream the rest.
  [[nodiscard]] std::uintptr_t take_one_range(Request& request, Threads threads, Waits waits);

  /// Makes the large ranges of the next stream that has some safe on the request's stream, which
  /// may have to wait for it. False if there is no such stream.
  [[nodiscard]] bool take_over_next_stream(Request& request);

  /// Joins all the free memory that is idle, or that the request's stream can be made to wait for.
  void merge_all(Request& request, Waits waits);

  /// Takes the free memory that `merge_all` had to leave, and has the request await it. If
  /// Quarry sees every capture, a framework's request first has the device wait in the host's
  /// place.
  void await_the_rest(Request& request, Waits waits);

  /// Empties and retires a few caches whose streams are dead.
  void sweep();

  /// Takes all free memory from the streams, and returns its work for the caller to wait for.
  [[nodiscard]] std::vector<PendingWork> seal_all();

  /// Takes an arena's free memory from its streams: into the idle heap, or else behind a fence.
  /// Returns whether some is still busy.
  bool collect_from(Arena& arena);

  /// The work that the arenas' unfenced memory still waits for, if there is any.
  [[nodiscard]] std::optional<PendingWork> unfenced_work();

  /// Moves the memory whose work has finished since `seal_all` into the idle heaps.
  void collect_all();

  /// The heap to add memory to that is safe only after a wait for the device from now on.
  [[nodiscard]] Heap& unfenced(Arena& arena) noexcept;

  std::uint64_t fences = 0;
  std::uint64_t ranges_moved = 0;
  std::uint64_t stream_waits = 0;

 private:
  /// How many ranges of nearly the right size are looked at, before a larger one is cut.
  static constexpr std::size_t usual_tries = 16;

  enum class Found : std::uint8_t { nothing, finished, busy };

  bool pass_on_without_waiting(Arena& arena);
  bool collect_own_thread(const StreamCache& own);
  Found collect(StreamCache& cache, Gaps gaps);
  bool collect_beside_frees(StreamCache& cache, Gaps gaps);
  bool unseal_if_finished(SealedHeap& sealed, Arena& arena);
  void reopen(StreamCache& cache) noexcept;
  void note_loss(StreamCache& cache, std::uint64_t ranges_before) const noexcept;
  template <class Visit>
  std::uintptr_t visit_others(const Request& request, Threads threads, std::size_t most,
                              const Visit& visit);
  static std::uintptr_t cut_block(Request& request, Heap& source, std::size_t tries = usual_tries);
  bool take_sealed(const Request& request, StreamCache& other, std::size_t wanted);

  const Epoch epoch_;
  Arenas& arenas_;
  StreamCaches& caches_;
  AddressMap& addresses_;
  NodeStore& store_;
  const ReservedCounter& reserved_;
  const StreamCache* has_the_turn_ = nullptr;
  const ThreadSlot* last_thread_ = nullptr;  // That of the latest request.
  const StreamCache* last_cache_ = nullptr;  // Likewise.
  std::size_t requests_in_a_row_ = 0;        // By that stream.
  std::size_t requests_until_calm_ = 0;
};

}  // namespace quarry::detail
