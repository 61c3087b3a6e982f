#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "support/arithmetic.hpp"

namespace quarry::detail {

inline constexpr unsigned class_count = 3;
inline constexpr unsigned large_class = class_count - 1;

/// A kind of slow work that a larger pool would have been spared.
enum class Effort : std::uint8_t {
  handover,      ///< A stream asked for memory after it had lost some to one of the same thread.
  interruption,  ///< The same, after it had lost some to another thread's.
  remapping,     ///< A free chunk was mapped again.
};
inline constexpr std::size_t effort_count = 3;

/// What a program has asked of the pool lately. `Demand` keeps track of it.
struct Recent {
  std::size_t peak_bytes = 0;  ///< Of live blocks.
  std::size_t streams = 0;
  std::array<double, effort_count> efforts{};
};

/// How far the pool may grow past the recent peak, as a share of it, to spare itself a step.
struct Slack {
  double least = 0;
  /// It rises to this as the program goes from the usual amount of `effort` to twice that.
  double most = least;
  std::optional<Effort> effort{};
};

/// Every number by which the pool trades time against memory. docs/pool.md has the bounds that
/// follow from them.
struct Policy {
  /// The largest block of each size class but the last. A class has chunks of its own, so a small
  /// block that lives long cannot pin a large chunk.
  std::array<std::size_t, large_class> largest_block{1 * mib, 4 * mib};

  // A chunk takes about 50 µs to map, whatever its size, but a live block pins all of it.

  /// A large block gets chunks of its own size, within these. The least are mapped at 300 GB/s. The
  /// most bound what a later, smaller block can pin.
  std::size_t least_large_chunk = 16 * mib;
  std::size_t most_large_chunk = 64 * mib;
  /// The most in a region, whose chunks are all mapped again at each wake: 16 GiB in 3 ms.
  std::size_t most_region_chunk = 256 * mib;
  /// One request maps about this many chunks at most, in 15 ms. A giant block gets larger chunks
  /// to stay within that, and the pool uses `most_slack` rather than remap more.
  std::size_t chunks_in_request = 256;
  /// Smaller blocks get the smallest chunks that hold them until their class has this many, which
  /// take 60 ms to map. Then a chunk holds this many of its first block.
  std::size_t small_chunks = 1024;
  std::size_t blocks_in_chunk = 32;
  /// A limit has room for at least this many chunks, since gaps in them cause refusals.
  std::size_t chunks_in_limit = 256;
  /// Less than one in this many parts of a whole is not worth rearranging: a size class of the
  /// pool, or the free chunks of a block. It would save little, and change a loop's layout.
  std::size_t minor_parts = 8;

  /// The peak is the highest of the last two windows of this many allocations. One holds dozens of
  /// a trainer's steps.
  std::size_t window = 250'000;

  /// How much of each `Effort` is usual, and over how many allocations it is counted.
  struct Pace {
    std::size_t usual;
    std::size_t allocations;
  };
  std::array<Pace, effort_count> paces{{
      {16, 500},                    // A handover takes 1 µs, so these add 30 ns to each allocation.
      {1, window},                  // An interruption holds up all threads for 20 µs.
      {chunks_in_request, window},  // A loop remaps in its first rounds, and then no more.
  }};

  /// The slack that every program gets. A lower value saves memory, and costs more remapping.
  double usual_slack = 0.08;
  /// Past this, streams give up the gaps between their small blocks too, which is slower, and huge
  /// blocks are always remapped. A long-running service of small blocks settles just below it.
  double tight_slack = 0.24;
  /// Best fit leaves requests that never repeat about this much in holes. With less they keep
  /// passing memory between streams, or remapping it.
  double hole_slack = 0.44;
  /// The pool passes this only if no idle memory can serve a request.
  double most_slack = 1;
  /// A small pool's waste is cheap, so this comes on top of `hole_slack`, and a part of it on top
  /// of less. Thousands of streams get a little each instead, to keep a few blocks.
  std::size_t extra_bytes = 32 * mib;
  std::size_t bytes_per_stream = 16 * kib;
  /// A huge block is over this share of the peak. Remapping is cheap beside the work on it.
  double huge_share = 1.0 / 16;

  /// Streams count as taking turns after this many slow requests with no sign of overlap, and
  /// one as alone if it has made them all.
  std::size_t calm_requests = 64;
  /// A fence takes as long as moving this many free ranges. So a stream that shares its gaps gives
  /// them up that many at a time.
  std::size_t ranges_per_fence = 16;

  /// How many aliases are kept for the next round of a loop. A look at one takes 0.1 µs.
  std::size_t aliases = 128;
  /// An alias makes way for a new one once it has been idle while this many chunks were remapped.
  std::size_t alias_lifetime = 16'384;

  [[nodiscard]] constexpr bool is_minor(std::size_t part, std::size_t whole) const noexcept {
    return part * minor_parts < whole;
  }

  /// The size of new chunks for a block of `size` bytes, in a class that holds `class_bytes`.
  [[nodiscard]] constexpr std::size_t chunk_size(std::size_t size, unsigned size_class,
                                                 std::size_t class_bytes,
                                                 std::optional<std::size_t> limit) const noexcept {
    const std::size_t cap = limit.value_or(SIZE_MAX) / chunks_in_limit;
    // Under a limit it is half the block, unless that is only a minor part of the largest chunk.
    const std::size_t limited = std::clamp(size / 2, cap / minor_parts, cap);
    std::size_t wanted =
        std::max(std::clamp(size, least_large_chunk, most_large_chunk), size / chunks_in_request);
    if (size_class != large_class) {
      const std::size_t least =
          std::max({largest_block[size_class], 2 * largest_block[0], std::bit_ceil(size)});
      wanted = class_bytes < small_chunks * least
                   ? least
                   : std::clamp(blocks_in_chunk * size, least, least_large_chunk);
    }
    return std::bit_floor(std::min(wanted, limited));
  }

  [[nodiscard]] constexpr Slack slack_for(Effort effort) const noexcept {
    return {effort == Effort::remapping ? usual_slack : 0,
            effort == Effort::interruption ? most_slack : hole_slack, effort};
  }

  /// How far past its usual amount an effort is, from 0 to 1.
  [[nodiscard]] constexpr double excess(const Recent& recent, Effort effort) const noexcept {
    const auto index = static_cast<std::size_t>(effort);
    return std::clamp((recent.efforts[index] / static_cast<double>(paces[index].usual)) - 1, 0.0,
                      1.0);
  }

  /// The bytes that the pool may hold under `slack`, for a block of `size` bytes.
  [[nodiscard]] constexpr double allowed_bytes(const Recent& recent, const Slack& slack,
                                               std::size_t size) const noexcept {
    if (slack.least == std::numeric_limits<double>::infinity()) return slack.least;
    const auto peak = static_cast<double>(recent.peak_bytes);
    double share = slack.least;
    if (slack.effort) share += excess(recent, *slack.effort) * (slack.most - slack.least);
    if (slack.effort == Effort::remapping && static_cast<double>(size) > huge_share * peak) {
      share = std::min(share, tight_slack);
    }
    const std::size_t extra = std::max(extra_bytes, recent.streams * bytes_per_stream);
    return peak + (share * peak) + (std::min(share / hole_slack, 1.0) * static_cast<double>(extra));
  }

  /// Whether a limit leaves less than twice the usual slack, so that a refusal may be near.
  [[nodiscard]] constexpr bool is_tight(std::optional<std::size_t> limit,
                                        const Recent& recent) const noexcept {
    return limit && static_cast<double>(*limit) < allowed_bytes(recent, {2 * usual_slack}, 0);
  }
};

inline constexpr Policy policy;

/// One way to find memory when a stream's cache has none.
struct Step {
  enum Way : std::uint8_t {
    own_thread,
    other_threads,
    join,
    remap,
    earlier_frees,
    all_idle,
    any_class,
    one_stream,
    streams,
    device
  };

  Way way;
  Slack slack;                   ///< The pool grows in its place if that keeps it within this.
  std::string_view description;  ///< As in docs/pool.md.
};

/// Programs count on their streams' not waiting for each other while there is room to grow.
inline constexpr Slack while_there_is_room{std::numeric_limits<double>::infinity()};

/// Each costs more time than the one before.
// clang-format off
inline constexpr std::array<Step, 10> steps{{
    {Step::own_thread,    policy.slack_for(Effort::handover),
     "Collect what this thread's other streams have finished with"},
    {Step::other_threads, policy.slack_for(Effort::interruption),
     "Take what other threads' streams have finished with"},
    {Step::join,          Slack{0},
     "Join free ranges and chunks of any class, or use an alias again"},
    {Step::remap,         policy.slack_for(Effort::remapping),
     "Remap free chunks, or exchange them for new ones"},
    {Step::earlier_frees, Slack{0},
     "Take the pending frees that the stream already runs behind"},
    {Step::all_idle,      Slack{policy.hole_slack},
     "Join all idle memory"},
    {Step::any_class,     Slack{policy.most_slack},
     "Use a hole among blocks of another size"},
    {Step::one_stream,    while_there_is_room,
     "Make the stream wait for the oldest work on a range that fits"},
    {Step::streams,       while_there_is_room,
     "Make the stream wait for others, and join their memory"},
    {Step::device,        while_there_is_room,
     "Wait for the device, join all free memory, and start again"},
}};
// clang-format on

}  // namespace quarry::detail
