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

#include "harness/subjects.hpp"
#include "harness/work.hpp"

namespace quarry::test::stress {

/// Blocks that one kernel writes and one kernel checks, since a launch costs more than the rest.
struct Batch {
  std::shared_ptr<Allocator> allocator;
  Stream stream;  ///< Where the blocks were last used.
  std::vector<Pattern> blocks{};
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
  std::atomic<std::uint64_t> operations = 0;
  std::atomic<std::uint64_t> end_of_turn = 0;
  std::atomic<std::uint64_t> swaps = 0;
  std::atomic<std::uint64_t> refusals = 0;  ///< By a limit or an injected failure.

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
  void step();
  bool one_in(std::uint64_t n) { return random_() % n == 0; }
  std::size_t pick_size();
  Stream pick_stream() { return streams_[random_() % streams_.size()]; }
  StreamRef pick_path(const Stream& stream);
  std::shared_ptr<void> maybe_fail_a_call();

  Batch make_batch(const Stream& stream, std::size_t most);
  Batch take_any_batch();
  void retire(Batch batch);
  void move_to(Batch& batch, const Stream& stream);

  void use_buffers();
  void read_on_a_second_stream();
  void exchange_a_parcel();
  void replace_a_stream();
  void squeeze();
  void fragment(const std::shared_ptr<Allocator>& allocator);
  void capture();

  Arena* arena_;
  Device device_;
  std::mt19937_64 random_;
  std::vector<Stream> streams_;
  std::vector<Batch> batches_;
};

}  // namespace quarry::test::stress
