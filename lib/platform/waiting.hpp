#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <list>
#include <map>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "platform/fence.hpp"

namespace quarry::detail {

/// Holds items until the device's work on them has finished, or a reset has ended it.
///
/// It has no mutex, and never waits. To wait for the items, take `pending_work` under your lock,
/// wait for that with no lock held, and then call `take_finished`.
///
/// A stream's work finishes in order, so each stream has a queue, of which only the front is looked
/// at. A busy stream thus costs one query however many items it has, and delays no other's items.
template <class T>
class Waiting {
 public:
  /// For `take_finished`: no limit.
  static constexpr std::size_t all = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// Adds an item that waits for `work`. If it throws, it has not moved from `item`.
  template <class Item>
  void add(Item&& item, PendingWork work) {
    add_entry(std::forward<Item>(item), std::move(work), {});
  }

  /// The same for an item that waits for all of `fences`, of which there is at least one.
  template <class Item>
  void add(Item&& item, const Fences& fences) {
    assert(!fences.empty());
    std::vector<PendingWork> works;
    works.reserve(fences.size());
    for (const auto& fence : fences) works.emplace_back(fence->epoch(), fence);
    PendingWork first = std::move(works.back());
    works.pop_back();
    add_entry(std::forward<Item>(item), std::move(first), std::move(works));
  }

  /// Calls `visit(T&)` for up to `most` items whose work has finished, removes them, and returns
  /// their number. If `visit` throws, that item stays.
  template <class Visit>
  std::size_t take_finished(std::size_t most, const Visit& visit) {
    std::size_t taken = 0;
    for (auto next = queues_.begin(); next != queues_.end() && taken < most;) {
      Queue& queue = next->second;
      while (taken < most && !queue.empty() && is_over(queue.front().work)) {
        if (!drop_finished_work(queue)) continue;
        visit(queue.front().item);
        queue.pop_front();
        --size_;
        ++taken;
      }
      next = queue.empty() ? queues_.erase(next) : std::next(next);
    }
    return taken;
  }

  /// Calls `visit(T&)` for every item, finished or not, and removes it. It first calls `wait` with
  /// each work of that item that is not lost, so use it on a list that no lock guards any more.
  template <class Wait, class Visit>
  void take_all(const Wait& wait, const Visit& visit) {
    const auto wait_unless_lost = [&](const PendingWork& work) {
      if (!work.is_lost()) wait(work);
    };
    for (auto& [stream, queue] : queues_) {
      for (; !queue.empty(); queue.pop_front(), --size_) {
        wait_unless_lost(queue.front().work);
        std::ranges::for_each(queue.front().later_work, wait_unless_lost);
        visit(queue.front().item);
      }
    }
    queues_.clear();
  }

  /// The work that the items wait for, from the oldest item to the newest.
  [[nodiscard]] std::vector<PendingWork> pending_work() const {
    std::vector<const Entry*> entries;
    for (const auto& [stream, queue] : queues_) {
      for (const Entry& entry : queue) entries.push_back(&entry);
    }
    std::ranges::sort(entries, {}, &Entry::number);
    std::vector<PendingWork> works;
    for (const Entry* entry : entries) {
      works.push_back(entry->work);
      works.insert(works.end(), entry->later_work.begin(), entry->later_work.end());
    }
    return works;
  }

 private:
  struct Entry {
    T item;
    PendingWork work;                     ///< That of the queue that it is in.
    std::vector<PendingWork> later_work;  ///< Looked at once `work` has finished.
    std::uint64_t number = 0;             ///< Rises with each `add`.
  };

  using Queue = std::list<Entry>;
  /// Nothing stands for the whole device. The thread tells per-thread default streams apart.
  using StreamName = std::pair<std::optional<CUstream>, std::thread::id>;

  static bool is_over(const PendingWork& work) { return work.is_finished() || work.is_lost(); }

  Queue& queue_for(const PendingWork& work) {
    if (work.fence() == nullptr) return queues_[{}];
    CUstream stream = work.fence()->stream();
    const bool is_per_thread = stream == CU_STREAM_PER_THREAD;
    return queues_[{stream, is_per_thread ? std::this_thread::get_id() : std::thread::id()}];
  }

  template <class Item>
  void add_entry(Item&& item, PendingWork work, std::vector<PendingWork> later_work) {
    Queue& queue = queue_for(work);
    queue.emplace_back(std::forward<Item>(item), std::move(work), std::move(later_work), ++added_);
    ++size_;
  }

  /// Whether all the work of the front entry has finished. If not, the entry moves to the queue of
  /// the work that has not.
  bool drop_finished_work(Queue& queue) {
    Entry& entry = queue.front();
    std::vector<PendingWork>& later = entry.later_work;
    while (!later.empty() && is_over(later.back())) later.pop_back();
    if (later.empty()) return true;
    Queue& next = queue_for(later.back());
    entry.work = std::move(later.back());
    later.pop_back();
    next.splice(next.end(), queue, queue.begin());
    return false;
  }

  std::map<StreamName, Queue> queues_;
  std::size_t size_ = 0;
  std::uint64_t added_ = 0;
};

}  // namespace quarry::detail
