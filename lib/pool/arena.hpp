#pragma once

#include <array>

#include "platform/stream_state.hpp"
#include "pool/placement/heap.hpp"

namespace quarry::detail {

/// Free memory that becomes idle once `work` has finished. Later frees do not join it, so even a
/// stream that is never idle gives it up in the end.
struct SealedHeap {
  SealedHeap(const AddressMap& addresses, NodeStore& store, unsigned arena) noexcept
      : heap(addresses, store, arena) {}

  Heap heap;
  PendingWork work;
};

/// A part of the pool whose chunks hold no other part's blocks. Arenas trade only whole chunks, so
/// whoever maps the chunk under a tensor sees nothing but what frameworks allocated.
struct Arena {
  Arena(unsigned number, const AddressMap& addresses, NodeStore& store) noexcept
      : number(number), idle(addresses, store, number), unfenced(addresses, store, number) {}

  const unsigned number;
  Heap idle;            ///< Memory that no work uses.
  SealedHeap unfenced;  ///< Memory that is safe only after a wait for the device.
};

inline constexpr unsigned general_arena = 0;
inline constexpr unsigned frameworks_arena = 1;
using Arenas = std::array<Arena, 2>;

/// The arena that `stream` allocates from. A block goes back to its own, whichever stream frees it.
[[nodiscard]] inline unsigned arena_of(StreamRef stream) noexcept {
  return framework_of(stream) != nullptr ? frameworks_arena : general_arena;
}

}  // namespace quarry::detail
