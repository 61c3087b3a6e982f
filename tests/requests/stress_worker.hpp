#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <vector>

#include <quarry/quarry.hpp>

#include "harness/cuda.hpp"
#include "harness/subjects.hpp"
#include "harness/work.hpp"
#include "requests/stress_buffer.hpp"

namespace quarry::test::stress {

/// Blocks that one kernel writes and one kernel checks, since a launch costs more than the rest.
struct Batch {
  std::shared_ptr<Allocator> allocator;
  Stream stream;  ///< Where the blocks were last used.
  std::vector<Pattern> blocks{};
};

/// A count that several threads raise. It is relaxed, so that it does not order the threads and
/// hide their races.
class Counter {
 public:
  /// Returns the new count.
  std::uint64_t add(std::uint64_t more = 1) {
    return count_.fetch_add(more, std::memory_order_relaxed) + more;
  }

  [[nodiscard]] std::uint64_t get() const { return count_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> count_ = 0;
};

/// What the threads of a stress test share.
struct Arena {
  /// An allocator, and how many operations pass before the next is swapped in.
  struct Turn {
    std::shared_ptr<Allocator> allocator;
    std::uint64_t length = 0;
  };

  /// A batch on its way to another thread.
  struct Parcel {
    Batch batch;
    Event written;
  };

  Arena(Device device, std::uint64_t length);

  /// Counts finished operations, and swaps allocators when a turn is over.
  void count(std::uint64_t done);

  const Device device;
  const std::uint64_t length;
  const Context context;
  std::vector<Turn> turns;
  std::shared_ptr<Allocator> pool;  ///< The first of them that is a `pool`.
  /// Growing buffers have allocators of their own, one of each strategy, since nobody can tell how
  /// many allocations and frees they make.
  std::vector<std::shared_ptr<Allocator>> for_growth;
  std::shared_ptr<Allocator> growth_pool;  ///< The one of those that is used most.
  std::shared_ptr<Allocator> budget;       ///< The last of `turns`. Its parent is `growth_pool`.
  std::atomic<std::uint64_t> end_of_turn = 0;

  Counter operations;  ///< The allocations and frees that the allocators of `turns` have seen.
  Counter requests;    ///< For a block, or to change a buffer's capacity; served or not.
  Counter refused_by_budgets;
  Counter refused_by_strategies;  ///< For a limit or an injected failure.
  Counter swaps;
  Counter trims;
  Counter resizes;
  Counter graph_launches;
  Counter graph_pools;

  std::mutex graph_mutex;  ///< Keeps the test's own graph calls out of another thread's capture.
  std::mutex limit_mutex;  ///< One thread at a time sets limits.
  std::mutex parcel_mutex;
  std::vector<Parcel> parcels;
};

/// One thread's random walk. Its choices follow from the seed; the interleaving does not.
class Worker {
 public:
  Worker(Arena& arena, std::uint32_t seed);

  /// Works until the arena has seen enough operations, then frees all that it holds.
  void run();

 private:
  /// A graph that checks the blocks that were freed in its capture, and writes `results`.
  struct KeptGraph {
    Executable executable;
    Batch results;
  };

  enum class Sizes : bool { mostly_small, large };

  void step();
  void maybe_cause_refusals();
  bool one_in(std::uint64_t n) { return random_() % n == 0; }
  std::size_t pick_size(Sizes sizes = Sizes::mostly_small);
  Stream pick_stream() { return streams_[random_() % streams_.size()]; }
  StreamRef pick_path(const Stream& stream);
  std::shared_ptr<void> maybe_fail_a_call();

  /// Counts a request to `allocator`, and its refusal. Returns whether it was served.
  template <class Request>
  bool attempt(const Allocator& allocator, const Request& request, bool a_call_may_fail = false);

  Batch make_batch(const Stream& stream, std::size_t most);
  Batch make_batch(std::shared_ptr<Allocator> allocator, const Stream& stream, std::size_t most,
                   Sizes sizes = Sizes::mostly_small);
  Batch take_any_batch();
  void retire(Batch batch);
  void move_to(Batch& batch, const Stream& stream);

  void use_buffers();
  void read_on_a_second_stream();
  void exchange_a_parcel();
  void replace_a_stream();
  void squeeze(Sizes sizes);
  void fragment(const std::shared_ptr<Allocator>& allocator);
  void overrun_a_budget();

  void start_a_buffer();
  void resize_the_buffer();

  void capture();
  void capture_in_a_pool();
  void launch(const Executable& executable, const Stream& stream);
  void launch_the_kept_graph();
  void drop_the_kept_graph();

  Arena* arena_;
  Device device_;
  std::mt19937_64 random_;
  std::vector<Stream> streams_;
  std::vector<Batch> batches_;
  std::optional<CheckedBuffer> buffer_;
  std::shared_ptr<Allocator> buffer_allocator_;
  std::optional<KeptGraph> graph_;
};

}  // namespace quarry::test::stress
