#include "accounting/label_counter.hpp"

#include <algorithm>
#include <tuple>

namespace quarry::detail {

LabelCounter::Counts LabelCounter::updated(Counts counts) const noexcept {
  const std::uint64_t version = live_.peak_version();
  if (counts.peak_version != version) counts.bytes_at_peak = counts.bytes;
  counts.peak_version = version;
  return counts;
}

void LabelCounter::add(const std::string& label, std::size_t bytes) {
  const BiasedLock::Guard guard(lock_);
  // A program may make up a label for each request, so those that hold nothing are forgotten.
  if (by_label_.size() > 2 * labels_after_sweep_) {
    std::erase_if(by_label_, [&](const auto& item) {
      return item.second.blocks == 0 && updated(item.second).bytes_at_peak == 0;
    });
    labels_after_sweep_ = by_label_.size() + 1;
  }
  Counts& counts = by_label_[label];
  counts = updated(counts);
  counts.bytes += bytes;
  ++counts.blocks;
}

void LabelCounter::enlarge(const std::string& label, std::size_t added) noexcept {
  const BiasedLock::Guard guard(lock_);
  Counts& counts = by_label_.find(label)->second;
  counts = updated(counts);
  counts.bytes += added;
}

void LabelCounter::remove(const std::string& label, std::size_t bytes) noexcept {
  const BiasedLock::Guard guard(lock_);
  Counts& counts = by_label_.find(label)->second;
  counts = updated(counts);
  counts.bytes -= bytes;
  --counts.blocks;
}

std::vector<Holder> LabelCounter::holders() const {
  const std::scoped_lock lock(lock_);
  const Stats stats = live_.stats();
  // What the labels do not account for has none.
  Holder rest{"", stats.live_bytes, stats.allocations - stats.deallocations, live_.highest_seen()};
  const auto subtract = [](std::size_t& from, std::size_t part) { from -= std::min(from, part); };
  std::vector<Holder> holders;
  for (const auto& [label, stored] : by_label_) {
    if (label.empty()) continue;
    const Counts counts = updated(stored);
    holders.push_back({label, counts.bytes, counts.blocks, counts.bytes_at_peak});
    subtract(rest.live_bytes, counts.bytes);
    subtract(rest.live_blocks, counts.blocks);
    subtract(rest.bytes_at_peak, counts.bytes_at_peak);
  }
  holders.push_back(rest);
  std::erase_if(holders,
                [](const Holder& each) { return each.live_bytes + each.bytes_at_peak == 0; });
  std::ranges::sort(holders, [](const Holder& a, const Holder& b) {
    return std::tie(b.live_bytes, b.bytes_at_peak, a.label) <
           std::tie(a.live_bytes, a.bytes_at_peak, b.label);
  });
  return holders;
}

}  // namespace quarry::detail
