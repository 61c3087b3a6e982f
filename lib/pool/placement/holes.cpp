#include "pool/placement/holes.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <tuple>

#include "support/arithmetic.hpp"

namespace quarry::detail {

void Holes::add(Heap& heap, const Foreign& foreign) {
  if (heap.owner_of(size_class_) == target_.owner_of(size_class_))
    own_sets_.push_back(&heap.of_class(size_class_));
  for (unsigned size_class = 0; size_class < class_count; ++size_class) {
    FreeSet& set = heap.of_class(size_class);
    const bool is_foreign = heap.owner_of(size_class) != target_.owner_of(size_class_);
    if (is_foreign && addresses_.bytes_of(heap.owner_of(size_class)) < foreign.least_owned)
      continue;
    set.for_each(addresses_.page(), [&](Range range) {
      if (!is_foreign) return pieces_.push_back({range, range.start, &set, false});
      Range run = addresses_.whole_chunks(range);
      const auto add_up_to = [&](std::uintptr_t end) {
        if (end > run.start) pieces_.push_back({between(run.start, end), range.start, &set, true});
      };
      if (foreign.largest_chunk != FreeSet::all) {
        addresses_.for_each_chunk(run, [&](const auto& chunk) {
          if (chunk->home.size <= foreign.largest_chunk) return;
          add_up_to(chunk->home.start);
          run = between(chunk->home.end(), run.end());
        });
      }
      add_up_to(run.end());
    });
  }
}

void Holes::add_beside(std::uintptr_t address) {
  for (FreeSet* set : own_sets_) {
    for (const Range range : {between(address - set->size_ending_at(address), address),
                              Range{address, set->size_starting_at(address)}}) {
      if (!range.empty()) pieces_.push_back({range, range.start, set, false});
    }
  }
}

void Holes::join(std::span<const std::uintptr_t> edges) {
  for (std::size_t index = pieces_.size(); index-- != 0;) {
    const Piece piece = pieces_[index];
    if (!piece.is_foreign) continue;
    add_beside(piece.usable.start);
    add_beside(piece.usable.end());
  }
  for (const std::uintptr_t edge : edges) add_beside(edge);
  const auto start_of = [](const Piece& piece) { return piece.usable.start; };
  std::ranges::sort(pieces_, {}, start_of);
  pieces_.erase(std::ranges::unique(pieces_, {}, start_of).begin(), pieces_.end());
  holes_.reserve(pieces_.size());
  for (const Piece& piece : pieces_) {
    if (holes_.empty() || holes_.back().end() != piece.usable.start)
      holes_.push_back({piece.usable.start, 0});
    holes_.back().size += piece.usable.size;
  }
}

Range Holes::around(std::uintptr_t address) const noexcept {
  const auto after = std::ranges::upper_bound(holes_, address, {}, &Range::start);
  return after != holes_.begin() && after[-1].contains(address) ? after[-1] : Range{address, 0};
}

std::uintptr_t Holes::take_best_fit(std::size_t size) noexcept {
  Range best;
  for (const Range hole : holes_) {
    if (hole.size >= size && (best.empty() || hole.size < best.size)) best = hole;
  }
  if (!best.empty()) take({best.start, size});
  return best.start;
}

Site Holes::best_site(std::size_t size, std::size_t small_gap,
                      std::span<const std::uintptr_t> ends) const {
  const std::size_t page = addresses_.page();
  Site best;
  std::tuple<std::size_t, std::size_t> best_cost{FreeSet::all, 0};
  addresses_.unbacked().for_each(0, [&](Range gap) {
    Site site{gap.start, gap, around(gap.start - 1), around(gap.end())};
    if (site.left.size + gap.size + site.right.size < size) return;
    const std::size_t present = std::max(site.left.size, site.right.size);
    site.missing = std::clamp(round_up(excess_of(size, present), page), page, gap.size);
    if (site.missing < gap.size) (site.left.size == present ? site.right : site.left) = {};

    const bool is_small = gap.size <= small_gap;
    const auto end = std::ranges::find(ends, gap.start);
    const std::tuple cost{site.missing, is_small            ? 0
                                        : end != ends.end() ? 1 + (end - ends.begin())
                                                            : FreeSet::all - gap.size};
    if (cost >= best_cost) return;
    const bool starts_region = std::ranges::any_of(
        addresses_.regions(), [&](const auto& region) { return region.range.start == gap.start; });
    if (present == 0 && !is_small && end == ends.end() && !starts_region) {
      site.gap = gap.after((gap.size - site.missing) / 2 / page * page);
    }
    best = site;
    best_cost = cost;
  });
  return best;
}

// Large chunks come first, since each takes as long to map, and then those of the smallest holes,
// which are of the least use where they are.
ChunkList Holes::chunks_to_move(const Site& site) const {
  std::vector<Range> holes = holes_;
  std::ranges::sort(holes, {}, &Range::size);
  std::multimap<std::size_t, std::shared_ptr<Chunk>, std::greater<>> by_useful_size;
  for (const Range hole : holes) {
    if (hole == site.left || hole == site.right) continue;
    addresses_.for_each_chunk(addresses_.whole_chunks(hole), [&](const auto& chunk) {
      by_useful_size.emplace(std::bit_floor(std::min(chunk->home.size, site.missing)), chunk);
    });
  }
  ChunkList chunks;
  std::size_t bytes = 0;
  for (const auto& [useful_size, chunk] : by_useful_size) {
    if (bytes >= site.missing) break;
    if (bytes + chunk->home.size <= site.gap.size) bytes += chunks.emplace_back(chunk)->home.size;
  }
  return chunks;
}

void Holes::take(std::span<Range> parts) noexcept {
  // From the last address down, so that each free range keeps its start.
  std::ranges::sort(parts, std::greater(), &Range::start);
  const auto for_each_piece = [&](const auto& visit) {
    for (const Range part : parts) {
      auto piece = std::ranges::lower_bound(pieces_, part.end(), {},
                                            [](const Piece& each) { return each.usable.start; });
      for (; !part.empty() && piece != pieces_.begin() && piece[-1].usable.end() > part.start;
           --piece) {
        visit(piece[-1], piece[-1].usable.overlap(part));
      }
    }
  };
  const auto chunks_under = [&](Range used) {
    return between(addresses_.chunk_at(used.start)->home.start,
                   addresses_.chunk_at(used.end() - 1)->home.end());
  };
  for_each_piece([&](const Piece& piece, Range used) {
    piece.set->carve(piece.range_start, piece.is_foreign ? chunks_under(used) : used);
  });
  for_each_piece([&](const Piece& piece, Range used) {
    if (!piece.is_foreign) return;
    const Range chunks = chunks_under(used);
    addresses_.set_owner(chunks, target_.owner_of(size_class_));
    for (const Range rest :
         {between(chunks.start, used.start), between(used.end(), chunks.end())}) {
      if (!rest.empty()) target_.put(rest);
    }
  });
}

}  // namespace quarry::detail
