#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <unordered_map>

#include "strategies/pool/shard.hpp"

namespace quarry::detail {

/// A pool's free memory, stream by stream, and the rules by which it passes between streams.
///
/// Everything but `recent` needs the pool's mutex. No shard may be locked by the caller.
class Shards {
 public:
  /// A stream as the pool knows it.
  struct Identity {
    std::uint64_t key;
    StreamState* state;
  };

  /// A shard that wants memory, and the stream to order its work on.
  struct Taker {
    Shard& shard;
    CUstream stream;
  };

  /// How much `collect` takes.
  enum class Reach : std::uint8_t {
    finished,    ///< As `spare`, but it parks nothing.
    spare,       ///< It leaves sheltered streams alone, and working ones their small gaps.
    everything,  ///< Gaps in different heaps cannot join, so now and then they must all meet.
  };

  Shards(const Epoch& epoch, NodeStore& store) noexcept
      : epoch_(epoch), store_(store), idle_(store), unfenced_(store), in_transit_(store) {}

  /// The shard that `key` had a moment ago, or null. Check its key again once it is locked.
  [[nodiscard]] Shard* recent(std::uint64_t key) const noexcept {
    Shard* shard = recent_[key % recent_.size()].load(std::memory_order_acquire);
    return shard != nullptr && shard->key.load(std::memory_order_relaxed) == key ? shard : nullptr;
  }

  /// The stream's shard, made if need be.
  [[nodiscard]] Shard& of(Identity stream);

  /// Memory that no work uses any more.
  [[nodiscard]] Heap& idle() noexcept { return idle_; }

  /// Memory that only `wait_for_device` can make safe.
  [[nodiscard]] Heap& unfenced() noexcept { return unfenced_; }

  /// Whether so many streams have come since the last `collect` that it is time to retire some.
  [[nodiscard]] bool crowded() const noexcept { return newcomers_ > 64 + active_.size() / 2; }

  /// Notes that `taker` has run short. If this thread has just come from another stream, moves what
  /// that one has finished with into `idle`. Streams that take turns then use memory as one stream
  /// would, where each would otherwise start beyond the other's and leave holes in the middle.
  void take_turn(Shard& taker);

  /// Moves what other streams have finished with into `idle`, without waiting for any. Returns how
  /// many it left alone because they are sheltered.
  std::size_t collect(const Shard& taker, Reach reach);

  /// Makes the taker's stream wait for other streams, from the one whose work is likely to finish
  /// first, until `enough` says so, and returns whether it did. It takes a range of `size` bytes if
  /// there is one, and leaves the rest, which would tie up whoever came to need it next.
  bool borrow(Taker taker, std::size_t size, const std::function<bool()>& enough);

  /// The same, but takes all the memory of each stream that holds over `least` bytes.
  bool seize(Taker taker, std::size_t least, const std::function<bool()>& enough);

  /// Moves all free memory, except that of `skipped`, into `idle`, and blocks until it is.
  void settle(const Shard* skipped);

  [[nodiscard]] bool valid();

 private:
  void rob(Shard& shard, Reach reach, std::chrono::steady_clock::time_point now);
  void deliver(Taker taker);

  Epoch epoch_;
  NodeStore& store_;
  std::array<std::atomic<Shard*>, 1024> recent_{};
  // A shard is never destroyed before the pool, since a thread may be about to lock it.
  std::list<Shard> active_;  // From the one that was longest ago in need.
  std::list<Shard> retired_;
  std::unordered_map<std::uint64_t, std::list<Shard>::iterator> by_key_;
  Shard* last_taker_ = nullptr;
  std::size_t newcomers_ = 0;
  Heap idle_;
  Heap unfenced_;
  Heap in_transit_;  // Spares holding two shards' locks at once.
};

}  // namespace quarry::detail
