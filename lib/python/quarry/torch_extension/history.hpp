#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace quarry::torch {

using c10::CachingDeviceAllocator::RecordContext;
using c10::CachingDeviceAllocator::TraceEntry;
using StackTrace = std::shared_ptr<c10::GatheredContext>;

/// PyTorch's memory history, for Quarry's blocks. Thread-safe, and it takes no lock while it is
/// off.
class History {
 public:
  using Tracker = c10::CachingDeviceAllocator::AllocatorTraceTracker;

  void configure(bool on, c10::CachingDeviceAllocator::CreateContextFn gather,
                 std::size_t most_entries, RecordContext when, bool clears,
                 const std::vector<std::string>& skipped) {
    std::map<c10::DeviceIndex, std::deque<TraceEntry>> dropped;
    const std::scoped_lock lock(mutex_);
    is_on_ = on;
    gather_ = on ? gather : nullptr;
    when_ = on ? when : RecordContext::NEVER;
    most_entries_ = std::max<std::size_t>(most_entries, 1);
    skipped_.clear();
    for (const std::string& name : skipped) {
      skipped_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    }
    if (!on || clears) dropped.swap(entries_);
  }

  void add_tracker(Tracker tracker) {
    const std::scoped_lock lock(mutex_);
    trackers_.push_back(std::move(tracker));
    has_trackers_ = true;
  }

  [[nodiscard]] bool is_wanted() const noexcept { return is_on_ || has_trackers_; }

  /// The caller's stack, if the history keeps those of this `level`. It may take Python's lock.
  [[nodiscard]] StackTrace stack_trace(RecordContext level) const {
    const auto gather = gather_.load();
    return gather != nullptr && when_ >= level ? gather() : nullptr;
  }

  void record(TraceEntry entry) {
    if (!compile_contexts().empty()) entry.compile_context_ = compile_contexts().back();
    if (when_ < RecordContext::ALLOC) entry.context_ = nullptr;
    const std::scoped_lock lock(mutex_);
    for (const Tracker& tracker : trackers_) tracker(entry);
    if (!is_on_ || skipped_.contains(entry.action_)) return;
    entry.time_.t_ = c10::getTime() / 1000;
    std::deque<TraceEntry>& entries = entries_[entry.device_];
    entries.push_back(std::move(entry));
    if (entries.size() > most_entries_) entries.pop_front();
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

  /// What `torch.compile` says that this thread is running, from the outermost on.
  static std::vector<std::string>& compile_contexts() {
    thread_local std::vector<std::string> contexts;
    return contexts;
  }

 private:
  std::atomic<bool> is_on_{false};
  std::atomic<bool> has_trackers_{false};
  std::atomic<c10::CachingDeviceAllocator::CreateContextFn> gather_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  mutable std::mutex mutex_;
  std::size_t most_entries_ = 1;
  std::set<TraceEntry::Action> skipped_;
  std::vector<Tracker> trackers_;
  std::map<c10::DeviceIndex, std::deque<TraceEntry>> entries_;
};

}  // namespace quarry::torch
