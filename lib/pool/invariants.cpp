// What a debug build asserts, at each trim and now and then on the slow path.

#include <algorithm>

#include "pool/pool.hpp"

namespace quarry::detail {
namespace {

bool lies_on_chunks_of(unsigned size_class, Range range, const AddressMap& addresses) {
  const Chunks& chunks = addresses.chunks();
  auto chunk = chunks.upper_bound(range.start);
  if (chunk == chunks.begin()) return false;
  std::uintptr_t reached = (--chunk)->first;
  for (; reached < range.end(); reached += chunk++->second.size) {
    if (chunk == chunks.end() || chunk->first != reached) return false;
    if (addresses.class_at(reached) != size_class) return false;
  }
  return true;
}

}  // namespace

// Each heap is in order, each free range lies on chunks of its class, no byte is free twice, and
// every chunk is counted as reserved.
bool Pool::invariants_hold(std::initializer_list<Heap*> heaps) {
  std::vector<Range> free;
  for (Heap* heap : heaps) {
    if (!heap->valid()) return false;
    for (unsigned size_class = 0; size_class < class_count; ++size_class) {
      for (const Range range : heap->of_class(size_class).ranges()) {
        if (!lies_on_chunks_of(size_class, free.emplace_back(range), addresses_)) return false;
      }
    }
  }
  std::ranges::sort(free, {}, &Range::start);
  const auto overlap = [](Range first, Range second) { return first.end() > second.start; };

  std::size_t in_chunks = 0;
  for (const auto& [start, chunk] : addresses_.chunks()) in_chunks += chunk.size;

  // The checks then take constant time for each request, however large the pool is.
  next_check_ = slow_requests_ + free.size() + addresses_.chunks().size();
  return std::ranges::adjacent_find(free, overlap) == free.end() && in_chunks <= reserved_bytes();
}

}  // namespace quarry::detail
