#include "pool/pending_frees.hpp"

#include <algorithm>
#include <utility>

#include "pool/placement/ranges.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"

namespace quarry::detail {

void PendingFrees::add(Range homes) noexcept {
  device_work.reset();
  if (homes.empty()) return;
  bool has_its_chunks = false;
  for (const Unfenced& each : unfenced()) {
    if (each.pages.overlap(homes) == homes) return;
    has_its_chunks = has_its_chunks || each.chunks.overlap(homes) == homes;
  }
  Unfenced added{everywhere, everywhere};
  // It fills up only while no fence can be had.
  if (homes == everywhere || is_full()) {
    unfenced_count_ = 0;
    has_its_chunks = false;
  } else {
    added = {.pages = pages_under(homes), .chunks = addresses_.chunks_around(homes)};
  }
  unfenced_.at(unfenced_count_++) = added;
  if (has_its_chunks) return;
  const std::size_t bytes = std::min(added.chunks.size, 2 * most_delayed_bytes);  // No overflow.
  unfenced_bytes_ += bytes;
  all_delayed_bytes_ += bytes;
}

// All that may throw comes first, so that no page is left without an entry.
void PendingFrees::add_fenced(Range pages) {
  Map added{{pages.start, Fenced{pages.end(), last_number_, last_moment_, last_}}};
  const auto after = split_at(pages.end());
  for (auto entry = split_at(pages.start); entry != after;) entry = erase(entry);
  fenced_.insert(after, added.extract(added.begin()));
}

void PendingFrees::add_taken(std::vector<Range> homes, std::size_t needed_bytes,
                             const PendingWork& work, std::shared_ptr<const Fence> fence) {
  constexpr std::size_t most_takes = 8;  // Each costs a query whenever a page is looked at.
  std::size_t bytes = 0;
  for (Range& range : homes) bytes += std::exchange(range, pages_under(range)).size;
  const std::vector<Range> pages = joined(std::move(homes));
  const std::vector<Range> own = busy_ranges();
  set_fence(std::move(fence));
  Taken taken{work, last_number_, excess_of(bytes, needed_bytes), {}};
  for (const Range range : pages) {
    add_fenced(range);
    for_each_part_outside(range, own, [&](Range part) { taken.pages.push_back(part); });
  }
  if (taken.pages.empty()) return;
  takes_.push_back(std::move(taken));
  if (takes_.size() > most_takes)
    takes_.erase(std::ranges::min_element(takes_, {}, &Taken::unused_bytes));
}

// A page that this stream has freed since has a later fence, or is unfenced, and so stays.
void PendingFrees::drop_finished_takes() {
  for (auto taken = takes_.begin(); taken != takes_.end();) {
    if (!taken->work.is_finished()) {
      ++taken;
      continue;
    }
    for (const Range pages : taken->pages) {
      const auto after = split_at(pages.end());
      for (auto entry = split_at(pages.start); entry != after;)
        entry = entry->second.number == taken->number ? erase(entry) : std::next(entry);
    }
    taken = takes_.erase(taken);
    oldest_.reset();
  }
}

bool PendingFrees::try_to_delay() noexcept {
  if (!has_unfenced()) return true;
  if (is_full() || unfenced_bytes_ > most_delayed_bytes) return false;
  if (all_delayed_bytes_ > most_delayed_bytes) forget_late_fences();
  if (all_delayed_bytes_ > most_delayed_bytes) return false;
  delayed_bytes_ = unfenced_bytes_;
  return true;
}

void PendingFrees::forget_late_fences() noexcept {
  attempt("look at a stream's frees", [&] {
    if (late_bytes_ == 0 || !last_late_fence_->passed()) return;
    all_delayed_bytes_ -= std::exchange(late_bytes_, 0);
    last_late_fence_ = nullptr;
  });
}

bool PendingFrees::has_unfenced_in(Range bytes) const noexcept {
  return std::ranges::any_of(
      unfenced(), [&](const Unfenced& each) { return !each.pages.overlap(bytes).empty(); });
}

// If it throws, the pages that it has not come to are still unfenced.
void PendingFrees::set_fence(std::shared_ptr<const Fence> fence) {
  last_ = std::move(fence);
  ++last_number_;
  last_moment_ = StreamOrder::now();
  for (; has_unfenced(); --unfenced_count_) add_fenced(unfenced_.at(unfenced_count_ - 1).pages);
  all_delayed_bytes_ -= std::exchange(unfenced_bytes_, 0) - delayed_bytes_;
  if (delayed_bytes_ != 0) last_late_fence_ = last_;
  late_bytes_ += std::exchange(delayed_bytes_, 0);
}

std::shared_ptr<Fence> PendingFrees::take_spare() noexcept {
  if (spares_.empty()) return nullptr;
  std::shared_ptr<Fence> spare = std::move(spares_.back());
  spares_.pop_back();
  return spare;
}

bool PendingFrees::is_busy(Range bytes) {
  drop_finished_takes();
  for (auto entry = first_ending_after(bytes.start);
       entry != fenced_.end() && entry->first < bytes.end(); entry = erase(entry)) {
    if (!has_passed(entry->second)) return true;
  }
  return has_unfenced_in(bytes);
}

std::vector<Range> PendingFrees::busy_ranges() {
  drop_finished_takes();
  std::vector<Range> busy;
  for (const Unfenced& each : unfenced()) busy.push_back(each.pages);
  oldest_.reset();
  for (auto entry = fenced_.begin(); entry != fenced_.end();) {
    if (!oldest_ || entry->second.number < oldest_->number) {
      if (has_passed(entry->second)) {
        entry = erase(entry);
        continue;
      }
      oldest_ = entry->second;
    }
    busy.push_back(between(entry->first, entry->second.end));
    ++entry;
  }
  return joined(std::move(busy));
}

bool PendingFrees::has_progressed() {
  drop_finished_takes();
  return !oldest_ || has_passed(*oldest_);
}

PendingFrees::Split PendingFrees::split_at_moment(Moment moment) const {
  std::vector<Range> later;
  for (const Unfenced& each : unfenced()) later.push_back(each.pages);
  const Fenced* last = nullptr;
  for (const auto& [start, entry] : fenced_) {
    if (entry.moment >= moment) {
      later.push_back(between(start, entry.end));
    } else if (last == nullptr || entry.number > last->number) {
      last = &entry;
    }
  }
  if (last == nullptr) return {};
  return {.earlier = last->fence, .later = joined(std::move(later))};
}

Range PendingFrees::pages_under(Range homes) const noexcept {
  const std::size_t page = addresses_.page();
  return between(homes.start & ~(page - 1), round_up(homes.end(), page));
}

PendingFrees::Map::iterator PendingFrees::first_ending_after(std::uintptr_t address) noexcept {
  const auto next = fenced_.upper_bound(address);
  return next != fenced_.begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

// Returns the first entry that starts at `address` or later. None lies across it then.
PendingFrees::Map::iterator PendingFrees::split_at(std::uintptr_t address) {
  const auto entry = first_ending_after(address);
  if (entry == fenced_.end() || entry->first >= address) return entry;
  const auto second_part = fenced_.emplace_hint(std::next(entry), address, entry->second);
  entry->second.end = address;
  return second_part;
}

PendingFrees::Map::iterator PendingFrees::erase(Map::iterator entry) noexcept {
  const std::shared_ptr<const Fence>& fence = entry->second.fence;
  if (fence.use_count() == 1)
    attempt("keep an event", [&] { spares_.push_back(std::const_pointer_cast<Fence>(fence)); });
  return fenced_.erase(entry);
}

bool PendingFrees::has_passed(const Fenced& entry) {
  if (entry.number > passed_number_ && entry.fence->passed()) passed_number_ = entry.number;
  return entry.number <= passed_number_;
}

}  // namespace quarry::detail
