#include "pool/pending_frees.hpp"

#include <algorithm>

namespace quarry::detail {

void PendingFrees::add(Range homes) noexcept {
  device_work.reset();
  const auto covers = [&](Range chunks) { return chunks.overlap(homes) == homes; };
  if (homes.empty() || std::ranges::any_of(unfenced(), covers)) return;
  // It fills up only while no fence can be had.
  const bool is_everywhere = homes == everywhere || unfenced_count_ == unfenced_.size();
  if (is_everywhere) drop_unfenced();
  const Range chunks = is_everywhere ? everywhere : addresses_.chunks_around(homes);
  unfenced_.at(unfenced_count_++) = chunks;
  all_unfenced_bytes_ += weight_of(chunks);
}

void PendingFrees::drop_unfenced(std::size_t kept) noexcept {
  while (unfenced_count_ > kept) all_unfenced_bytes_ -= weight_of(unfenced_.at(--unfenced_count_));
}

bool PendingFrees::has_unfenced_in(Range bytes) const noexcept {
  return std::ranges::any_of(unfenced(), [&](Range each) { return !each.overlap(bytes).empty(); });
}

// If it throws, the chunks that it has not come to are still unfenced.
void PendingFrees::set_fence(std::shared_ptr<const Fence> fence) {
  last_ = std::move(fence);
  ++last_number_;
  for (; has_unfenced(); drop_unfenced(unfenced_count_ - 1)) {
    const Range chunks = unfenced_.at(unfenced_count_ - 1);
    const auto after = split_at(chunks.end());
    for (auto entry = split_at(chunks.start); entry != after;) entry = erase(entry);
    fenced_.emplace_hint(after, chunks.start, Fenced{chunks.end(), last_number_, last_});
  }
}

std::shared_ptr<Fence> PendingFrees::take_spare() noexcept {
  if (spares_.empty()) return nullptr;
  std::shared_ptr<Fence> spare = std::move(spares_.back());
  spares_.pop_back();
  return spare;
}

bool PendingFrees::is_busy(Range bytes) {
  for (auto entry = first_ending_after(bytes.start);
       entry != fenced_.end() && entry->first < bytes.end(); entry = erase(entry)) {
    if (!has_passed(entry->second)) return true;
  }
  return has_unfenced_in(bytes);
}

std::vector<Range> PendingFrees::busy_ranges() {
  std::vector<Range> busy(unfenced().begin(), unfenced().end());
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
  std::ranges::sort(busy, {}, &Range::start);
  return busy;
}

bool PendingFrees::has_progressed() { return !oldest_ || has_passed(*oldest_); }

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

PendingFrees::Map::iterator PendingFrees::erase(Map::iterator entry) {
  const std::shared_ptr<const Fence>& fence = entry->second.fence;
  if (fence.use_count() == 1) spares_.push_back(std::const_pointer_cast<Fence>(fence));
  return fenced_.erase(entry);
}

bool PendingFrees::has_passed(const Fenced& entry) {
  if (entry.number > passed_number_ && entry.fence->passed()) passed_number_ = entry.number;
  return entry.number <= passed_number_;
}

}  // namespace quarry::detail
