#include "strategies/pool/stitches.hpp"

#include <algorithm>
#include <span>
#include <utility>

namespace quarry::detail {
namespace {

/// Whether `test` holds for each piece of the first `size` bytes of `parts`.
template <class Test>
bool all_pieces(std::span<const Range> parts, std::size_t size, const Test& test) {
  for (auto part = parts.begin(); size != 0; ++part) {
    const Range piece{part->start, std::min(part->size, size)};
    if (!test(piece)) return false;
    size -= piece.size;
  }
  return true;
}

}  // namespace

std::size_t Stitches::material_in(const FreeSet& free) const {
  std::size_t bytes = 0;
  for (const Range range : free.ranges(pages_.chunk())) bytes += pages_.chunks_within(range).size;
  return bytes;
}

std::uintptr_t Stitches::reuse(std::size_t size, FreeSet& free) {
  if (free.bytes() < size) return 0;
  for (Stitch& stitch : stitches_) {
    if (stitch.idle() && stitch.alias.size >= size &&
        all_pieces(stitch.parts, size, [&](Range piece) { return free.contains(piece); })) {
      return occupy(stitch, size, free);
    }
  }
  return 0;
}

std::uintptr_t Stitches::make(std::size_t size, FreeSet& free) {
  Stitch stitch;
  std::size_t missing = round_up(size, pages_.chunk());
  const std::vector<Range> ranges = free.ranges(pages_.chunk());
  // The largest ranges first: few parts are quick to check, and likely to be free together again.
  for (auto range = ranges.rbegin(); range != ranges.rend() && missing != 0; ++range) {
    const Range chunks = pages_.chunks_within(*range);
    if (chunks.empty()) continue;
    stitch.parts.push_back({chunks.start, std::min(chunks.size, missing)});
    missing -= stitch.parts.back().size;
  }

  if (stitches_.size() == stitches_.capacity()) stitches_.reserve(2 * stitches_.size() + 1);
  const std::optional<Range> alias = pages_.alias(stitch.parts);
  if (!alias) return 0;
  stitch.alias = *alias;
  return occupy(stitches_.emplace_back(std::move(stitch)), size, free);
}

std::uintptr_t Stitches::occupy(Stitch& stitch, std::size_t size, FreeSet& free) noexcept {
  all_pieces(stitch.parts, size, [&](Range piece) {
    free.carve(piece);
    pages_.vacate(pages_.chunks_within(piece));
    return true;
  });
  stitch.occupied = round_up(size, pages_.chunk());
  return stitch.alias.start;
}

void Stitches::put(Range block, FreeSet& free) noexcept {
  const auto stitch = std::ranges::find(stitches_, block.start,
                                        [](const Stitch& each) { return each.alias.start; });
  if (stitch == stitches_.end()) return;
  all_pieces(stitch->parts, block.size, [&](Range piece) {
    free.put(piece);
    return true;
  });
  pages_.vacate(stitch->alias);
  stitch->occupied = 0;
}

bool Stitches::any_unused() const noexcept {
  return std::ranges::any_of(
      stitches_, [](const Stitch& stitch) { return stitch.occupied != stitch.alias.size; });
}

void Stitches::unmap_unused() noexcept {
  for (Stitch& stitch : stitches_) {
    pages_.shorten_alias(stitch.alias.start, stitch.occupied);
    stitch.alias.size = stitch.occupied;
  }
  std::erase_if(stitches_, [](const Stitch& stitch) { return stitch.idle(); });
}

std::size_t Stitches::idle_count() const noexcept {
  return std::ranges::count_if(stitches_, &Stitch::idle);
}

std::size_t Stitches::idle_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const Stitch& stitch : stitches_) bytes += stitch.idle() ? stitch.alias.size : 0;
  return bytes;
}

}  // namespace quarry::detail
