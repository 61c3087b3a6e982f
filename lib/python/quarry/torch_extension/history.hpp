#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "forwarding_allocator.hpp"
#include "segments.hpp"

namespace quarry::torch {

using StackTrace = std::shared_ptr<c10::GatheredContext>;

/// PyTorch's memory history, for Quarry's blocks. Thread-safe, and it takes no lock while it is
/// off.
class History {
 public:
  /// `segments` are those of now, for a history that starts with this call.
  void configure(const HistorySettings& settings, std::map<DeviceIndex, Segments> segments) {
    std::map<DeviceIndex, std::deque<TraceEntry>> dropped;
    const std::scoped_lock lock(mutex_);
    if (is_on_ != settings.is_on) segments_ = std::move(segments);
    is_on_ = settings.is_on;
    gather_ = settings.is_on ? settings.gather : nullptr;
    when_ = settings.is_on ? settings.when : RecordContext::NEVER;
    most_entries_ = std::max<std::size_t>(settings.most_entries, 1);
    skipped_ = settings.skipped;
    if (!settings.is_on || settings.clears) dropped.swap(entries_);
  }

  void add_tracker(cca::AllocatorTraceTracker tracker) {
    const std::scoped_lock lock(mutex_);
    trackers_.push_back(std::move(tracker));
    has_trackers_ = true;
  }

  [[nodiscard]] bool is_on() const noexcept { return is_on_; }
  [[nodiscard]] bool is_wanted() const noexcept { return is_on_ || has_trackers_; }

  /// The caller's stack, if the history keeps those of this `level`. It may take Python's lock.
  [[nodiscard]] StackTrace stack_trace(RecordContext level) const {
    const auto gather = gather_.load();
    return gather != nullptr && when_ >= level ? gather() : nullptr;
  }

  void record(TraceEntry entry) {
    const std::scoped_lock lock(mutex_);
    for (const auto& tracker : trackers_) tracker(entry);
    keep(std::move(entry));
  }

  /// Lets `change` add or remove a block, fits the segments to `reserved`, and records what became
  /// of them with the stack and stream of `cause`. Trackers are not told: they would register the
  /// segments with NCCL, which needs those of `cudaMalloc`.
  template <class Change>
  void update_segments(TraceEntry cause, std::size_t reserved, const Change& change) {
    const std::scoped_lock lock(mutex_);
    if (!is_on_) return;
    Segments& segments = segments_[cause.device_];
    change(segments);
    const Segments::Changes changes = segments.fit(reserved);
    for (const int wanted : {-1, 1}) {
      cause.action_ = wanted < 0 ? TraceEntry::SEGMENT_FREE : TraceEntry::SEGMENT_ALLOC;
      for (const auto& [range, found] : changes) {
        std::tie(cause.addr_, cause.size_) = range;
        if (found == wanted) keep(cause);
      }
    }
  }

  /// None while the history is off.
  [[nodiscard]] Segments segments(DeviceIndex device) {
    const std::scoped_lock lock(mutex_);
    return segments_[device];
  }

  /// Merges its entries, by time, into those of PyTorch's own allocator.
  void merge_into(std::vector<std::vector<TraceEntry>>& by_device) const {
    const std::scoped_lock lock(mutex_);
    for (const auto& [device, own] : entries_) {
      if (std::cmp_greater_equal(+device, by_device.size())) continue;
      std::vector<TraceEntry> all;
      const auto time = [](const TraceEntry& entry) { return entry.time_.t_; };
      std::ranges::merge(own, by_device[device], std::back_inserter(all), {}, time, time);
      const auto kept = static_cast<std::ptrdiff_t>(std::min(all.size(), most_entries_));
      by_device[device].assign(all.end() - kept, all.end());
    }
  }

 private:
  void keep(TraceEntry entry) {
    if (!is_on_ || skipped_.contains(entry.action_)) return;
    if (when_ < RecordContext::ALLOC) entry.context_ = nullptr;
    entry.time_.t_ = c10::getTime() / 1000;
    std::deque<TraceEntry>& entries = entries_[entry.device_];
    entries.push_back(std::move(entry));
    if (entries.size() > most_entries_) entries.pop_front();
  }

  std::atomic<bool> is_on_{false};
  std::atomic<bool> has_trackers_{false};
  std::atomic<cca::CreateContextFn> gather_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  mutable std::mutex mutex_;
  std::size_t most_entries_ = 1;
  std::set<TraceEntry::Action> skipped_;
  std::vector<cca::AllocatorTraceTracker> trackers_;
  std::map<DeviceIndex, std::deque<TraceEntry>> entries_;
  std::map<DeviceIndex, Segments> segments_;
};

}  // namespace quarry::torch
