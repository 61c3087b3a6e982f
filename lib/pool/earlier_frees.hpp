#pragma once

#include <vector>

#include "platform/stream_order.hpp"
#include "pool/request.hpp"
#include "pool/stream_caches.hpp"

namespace quarry::detail {

/// The pending frees of other streams that a request's stream already runs behind, as after a wait
/// for an event. Taking them holds that stream up no further. Without it, a producer that runs
/// ahead of the GPU would need new memory for every block.
///
/// The `take` methods move memory into the request's heap, and return whether they found any. They
/// need the pool's mutex.
class EarlierFrees {
 public:
  /// The request's cache must have `pending_frees`.
  EarlierFrees(const Epoch& epoch, StreamCaches& caches, const AddressMap& addresses,
               Request& request);

  /// Room for the block, from one range.
  [[nodiscard]] bool take_range();

  /// Whole chunks, up to the block's size: those of its class, and of a class of smaller blocks
  /// that holds `least_class_bytes`.
  [[nodiscard]] bool take_chunks(std::size_t least_class_bytes);

 private:
  /// A part of one of another stream's free ranges.
  struct Piece {
    FreeSet* set;
    unsigned size_class;
    std::uintptr_t range_start;
    Range part;
  };
  using Pieces = std::vector<Piece>;

  template <class Choose>
  bool take(const Choose& choose);
  [[nodiscard]] Pieces pieces_of(StreamCache& other, std::span<const Range> later) const;

  const Epoch& epoch_;
  StreamCaches& caches_;
  const AddressMap& addresses_;
  Request& request_;
  const StreamOrder order_;
  std::size_t missing_bytes_;
};

}  // namespace quarry::detail
