#include "pool/earlier_frees.hpp"

#include <algorithm>

namespace quarry::detail {
namespace {

/// The longest part of `range` that is in none of `others`, which are sorted and do not overlap.
Range longest_part_outside(Range range, std::span<const Range> others) {
  Range longest;
  auto next = std::ranges::upper_bound(others, range.start, {}, &Range::end);
  for (; next != others.end() && next->start < range.end(); ++next) {
    longest = std::ranges::max(longest, between(range.start, next->start), {}, &Range::size);
    range = between(next->end(), range.end());
  }
  return std::ranges::max(longest, range, {}, &Range::size);
}

}  // namespace

EarlierFrees::EarlierFrees(const Epoch& epoch, StreamCaches& caches, const AddressMap& addresses,
                           Request& request)
    : epoch_(epoch),
      caches_(caches),
      addresses_(addresses),
      request_(request),
      order_(request.cache.pending_frees->stream),
      missing_bytes_(request.size) {}

// Takes the pieces that `choose` leaves of each stream's, until no byte is missing.
template <class Choose>
bool EarlierFrees::take(const Choose& choose) {
  StreamCache& own = request_.cache;
  bool has_taken = false;
  for (StreamCache& other : caches_.queue()) {
    if (&other == &own || other.pending_frees == nullptr || missing_bytes_ == 0) continue;
    const Moment end = order_.end_on(other.pending_frees->stream);
    if (end == 0) continue;
    const std::scoped_lock lock(other.lock);
    const auto [fence, later] = other.pending_frees->split_at_moment(end);
    if (fence == nullptr) continue;
    Pieces pieces = pieces_of(other, later);
    choose(pieces);
    if (pieces.empty()) continue;
    fence->hold_back(epoch_, request_.stream);
    for (const Piece& piece : pieces) {
      piece.set->carve(piece.range_start, piece.part);
      own.heap.put(piece.part);
      own.note_busy(epoch_, request_.stream, piece.part);
    }
    own.note_use(epoch_, request_.stream);
    has_taken = true;
  }
  return has_taken;
}

// It passes over ranges of less than a page, of which there can be millions.
EarlierFrees::Pieces EarlierFrees::pieces_of(StreamCache& other,
                                             std::span<const Range> later) const {
  Pieces pieces;
  other.heap.empty_stacks();
  for (Heap* heap : {&other.heap, other.sealed_heap()}) {
    for (unsigned size_class = 0; heap != nullptr && size_class < class_count; ++size_class) {
      FreeSet& set = heap->of_class(size_class);
      set.for_each(size_class == 0 ? addresses_.page() : 0, [&](Range range) {
        pieces.push_back({&set, size_class, range.start, longest_part_outside(range, later)});
      });
    }
  }
  return pieces;
}

// The block keeps the rest of its chunks from going back in any case, so that comes along.
bool EarlierFrees::take_range() {
  return take([&](Pieces& pieces) {
    std::erase_if(pieces, [&](const Piece& piece) {
      return piece.size_class != request_.size_class || piece.part.size < request_.size;
    });
    if (pieces.empty()) return;
    Piece best = std::ranges::min(pieces, {}, [](const Piece& piece) { return piece.part.size; });
    best.part = best.part.overlap(addresses_.chunks_around({best.part.start, request_.size}));
    pieces = {best};
    missing_bytes_ = 0;
  });
}

bool EarlierFrees::take_chunks(std::size_t least_class_bytes) {
  const auto is_of_use = [&](unsigned size_class) {
    const std::size_t class_bytes = addresses_.bytes_of(request_.cache.heap.owner_of(size_class));
    return size_class == request_.size_class ||
           (size_class < request_.size_class && class_bytes >= least_class_bytes);
  };
  return take([&](Pieces& pieces) {
    for (Piece& piece : pieces) {
      const FreeSet& own = request_.cache.heap.of_class(piece.size_class);
      const std::size_t wanted = is_of_use(piece.size_class) ? missing_bytes_ : 0;
      const Range chunks = addresses_.first_chunks(piece.part, wanted);
      missing_bytes_ -= std::min(missing_bytes_, chunks.size);
      // A chunk that both streams have a part of would never be whole in either heap.
      const bool joins =
          own.size_ending_at(piece.part.start) != 0 || own.size_starting_at(piece.part.end()) != 0;
      if (wanted == 0 || !joins || chunks.size >= wanted) piece.part = chunks;
    }
    std::erase_if(pieces, [](const Piece& piece) { return piece.part.empty(); });
  });
}

}  // namespace quarry::detail
