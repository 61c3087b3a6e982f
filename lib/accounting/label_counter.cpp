#include "accounting/label_counter.hpp"

#include <algorithm>
#include <cassert>
#include <span>
#include <tuple>

#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

bool is_larger(const Holder& a, const Holder& b) {
  return std::tie(b.live_bytes, b.bytes_at_peak, a.label) <
         std::tie(a.live_bytes, a.bytes_at_peak, b.label);
}

}  // namespace

LabelCounter::Counts LabelCounter::updated(Counts counts) const noexcept {
  const std::uint64_t version = live_.peak_version();
  if (counts.peak_version != version) counts.bytes_at_peak = counts.bytes;
  counts.peak_version = version;
  return counts;
}

Holder LabelCounter::holder_of(const Entry& entry) const {
  const Counts counts = updated(entry.second);
  return {entry.first, counts.bytes, counts.blocks, counts.bytes_at_peak};
}

LabelCounter::Entry& LabelCounter::find_or_add(const std::string& label) {
  if (const auto known = by_label_.find(label); known != by_label_.end()) return *known;
  if (by_label_.size() > 2 * labels_after_sweep_) forget_idle_labels();
  heap_.push_back(nullptr);
  Rollback rollback([&] { heap_.pop_back(); });
  heap_.back() = &*by_label_.try_emplace(label, Counts{.place = heap_.size() - 1}).first;
  rollback.commit();
  return *heap_.back();
}

// A program may make up a label for each request, so those that hold nothing are forgotten.
void LabelCounter::forget_idle_labels() noexcept {
  std::erase_if(by_label_, [&](const Entry& entry) {
    return entry.second.blocks == 0 && updated(entry.second).bytes_at_peak == 0;
  });
  labels_after_sweep_ = by_label_.size() + 1;
  heap_.clear();
  for (Entry& entry : by_label_) {
    entry.second.place = heap_.size();
    heap_.push_back(&entry);
    move_in_heap(entry);
  }
}

void LabelCounter::change(Entry& entry, std::size_t added_bytes, int added_blocks) noexcept {
  Counts& counts = entry.second = updated(entry.second);
  counts.bytes += added_bytes;
  counts.blocks += added_blocks;
  move_in_heap(entry);
}

void LabelCounter::move_in_heap(Entry& entry) noexcept {
  const std::size_t& place = entry.second.place;
  assert(heap_[place] == &entry);
  const auto bytes_at = [&](std::size_t at) {
    return at < heap_.size() ? heap_[at]->second.bytes : 0;
  };
  const auto swap_with = [&](std::size_t other) {
    std::swap(heap_[place], heap_[other]);
    std::swap(heap_[place]->second.place, entry.second.place);
  };
  while (place != 0 && bytes_at((place - 1) / 2) < bytes_at(place)) swap_with((place - 1) / 2);
  while (true) {
    const std::size_t left = 2 * place + 1;
    const std::size_t larger = bytes_at(left) < bytes_at(left + 1) ? left + 1 : left;
    if (bytes_at(larger) <= bytes_at(place)) return;
    swap_with(larger);
  }
}

void LabelCounter::add(const std::string& label, std::size_t bytes) {
  const BiasedLock::Guard guard(lock_);
  change(find_or_add(label), bytes, 1);
}

void LabelCounter::enlarge(const std::string& label, std::size_t added) noexcept {
  const BiasedLock::Guard guard(lock_);
  change(*by_label_.find(label), added, 0);
}

void LabelCounter::remove(const std::string& label, std::size_t bytes) noexcept {
  const BiasedLock::Guard guard(lock_);
  change(*by_label_.find(label), -bytes, -1);
}

std::vector<Holder> LabelCounter::holders() const {
  const std::scoped_lock lock(lock_);
  const Stats stats = live_.stats();
  // What the labels do not account for has none.
  Holder rest{"", stats.live_bytes, stats.allocations - stats.deallocations, live_.highest_seen()};
  const auto subtract = [](std::size_t& from, std::size_t part) { from -= std::min(from, part); };
  std::vector<Holder> holders;
  for (const Entry& entry : by_label_) {
    if (entry.first.empty()) continue;
    const Holder& holder = holders.emplace_back(holder_of(entry));
    subtract(rest.live_bytes, holder.live_bytes);
    subtract(rest.live_blocks, holder.live_blocks);
    subtract(rest.bytes_at_peak, holder.bytes_at_peak);
  }
  holders.push_back(rest);
  std::erase_if(holders,
                [](const Holder& each) { return each.live_bytes + each.bytes_at_peak == 0; });
  std::ranges::sort(holders, is_larger);
  return holders;
}

std::vector<Holder> LabelCounter::largest_holders(unsigned count) const {
  const std::scoped_lock lock(lock_);
  // The n largest are in the heap's first n levels. One more allows for the label with no name.
  const std::size_t candidates = std::min(heap_.size(), std::size_t{2} << count);
  std::vector<Holder> holders;
  for (const Entry* entry : std::span(heap_).first(candidates)) {
    if (!entry->first.empty() && entry->second.blocks != 0) holders.push_back(holder_of(*entry));
  }
  std::ranges::sort(holders, is_larger);
  holders.resize(std::min<std::size_t>(holders.size(), count));
  return holders;
}

}  // namespace quarry::detail
