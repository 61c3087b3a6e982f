#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <optional>

#include "support/arithmetic.hpp"

namespace quarry::detail {

inline constexpr unsigned class_count = 3;

/// Every number by which the pool trades time against memory. docs/pool.md has the bounds that
/// follow from them.
struct Policy {
  /// The largest block of each size class but the last. A class has chunks of its own, so a small
  /// block that lives long cannot pin a large chunk.
  std::array<std::size_t, class_count - 1> largest_block{1 * mib, 4 * mib};

  // A chunk takes as long to map whatever its size, but a live block pins all of it.
  std::array<std::size_t, class_count> least_chunk{2 * mib, 4 * mib, 16 * mib};
  std::size_t most_chunk = 128 * mib;  ///< Up to this, a chunk is as large as its first block,
  std::size_t chunks_in_pool = 64;     ///< but no more than this part of the pool.
  // A limit says that memory is scarce, and how large the pool may become.
  std::size_t chunks_in_limit = 256;
  std::size_t chunks_in_limited_block = 2;
  std::size_t least_limited_chunk = 8 * mib;

  std::size_t report_period = 1024;  ///< Allocations between a stream's reports to the pool.
  std::size_t batch = 64;            ///< The most large ranges of a class that move in one step.
  std::size_t fit_search = 16;       ///< How many ranges of nearly the right size are looked at.
  std::size_t join_divisor = 8;      ///< Ranges under this part of a request are not worth joining.
  std::size_t busy_streams = 8;      ///< How many streams a request finds busy before it gives up.
  std::size_t swept_streams = 4;     ///< How many old streams each new one checks for being dead.

  // What the slow path costs on an H100, in ns.
  double range_ns = 40;
  double fence_ns = 600;
  double other_thread_ns = 20'000;  ///< Interrupting another thread, to look at its stream's cache.
  double chunk_ns = 45'000;
  double allowed_ns = 30;  ///< What an allocation may spend on handovers without running up debt,
  double allowed_other_thread_ns = 1;  ///< and on interrupts, which hold up every thread.

  // How far the pool grows past the peak of live bytes, as a share of that, rather than ...
  double free_waste = 0.02;    ///< ... try anything else first,
  double gap_waste = 0.24;     ///< ... take the gaps between other streams' small blocks,
  double search_waste = 0.48;  ///< ... search all streams for memory that they are done with,
  double debt_waste = 0.44;    ///< ... go on with handovers or moves that cost too much,
  double most_waste = 1;  ///< ... or go on interrupting other threads, or join all free memory.
  std::size_t extra_bytes = 32 * mib;  ///< What a small pool may add to those.

  /// How often a request that the pool has no room for waits for the device and tries again. Other
  /// threads may take the memory that it has waited for.
  std::size_t shortage_waits = 8;

  /// A loop moves chunks only in its first round. Past this many, each move allows more waste.
  double free_moves = 700;
  double waste_per_move = 0.002;
  /// Moves are cheap beside the work on a few huge blocks. So they allow only this much waste, and
  /// `moving_bytes_per_block` more for each live block.
  double moving_waste = 0.2;
  std::size_t moving_bytes_per_block = 8 * mib;

  /// Streams that take each other's gaps, and each place their own blocks, need this many times the
  /// live bytes. In a smaller pool they place all small blocks together, and give up their gaps
  /// after `sharing_batch` frees. At its limit the pool cannot afford to be wrong about that.
  double roomy = 1.7;
  double roomy_at_limit = 2.5;
  std::size_t sharing_batch = 16;

  /// A program that needs more aliases than are kept is no loop, so its chunks get new homes
  /// instead. It may become one, so aliases are tried again after this many requests that map.
  std::size_t remappings_without_aliases = 4096;
  /// Even in a loop, free chunks get new homes if their block is this many times as large as they.
  std::size_t moved_divisor = 8;

  // Aliases that no block uses are kept for the next round of a loop, within these bounds.
  std::size_t idle_aliases = 128;
  std::size_t idle_remappings = 128;   ///< How long, in a program that is no loop.
  std::size_t idle_alias_factor = 32;  ///< Times the reserved bytes.
  std::size_t idle_alias_shares = 4;   ///< Of the `address_shares`.
  std::size_t busy_alias_factor = 2;   ///< How far past those it goes while work still uses them.
  std::size_t alias_room_factor = 4;   ///< An alias has the addresses to grow this many times.

  std::size_t addresses_per_limit = 8;
  std::size_t addresses_per_device = 2;
  std::size_t address_shares = 32;  ///< The parts of what `ulimit -v` still allows.

  [[nodiscard]] constexpr unsigned class_of(std::size_t size) const noexcept {
    unsigned size_class = 0;
    for (const std::size_t largest : largest_block) size_class += size > largest ? 1 : 0;
    return size_class;
  }

  /// The size of the chunks for a block of `size` bytes, in a pool of `reserved`.
  [[nodiscard]] constexpr std::size_t chunk_size(std::size_t size, std::size_t reserved,
                                                 std::optional<std::size_t> limit) const noexcept {
    const std::size_t least = least_chunk[class_of(size)];
    if (!limit)
      return std::bit_floor(
          std::clamp(std::min(size, reserved / chunks_in_pool), least, most_chunk));
    const std::size_t wanted = std::clamp(size / chunks_in_limited_block,
                                          std::min(least, least_limited_chunk), most_chunk);
    return std::bit_floor(std::min(wanted, *limit / chunks_in_limit));
  }
};

inline constexpr Policy policy;

}  // namespace quarry::detail
