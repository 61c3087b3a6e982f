#include "requests/graph_segments.hpp"

#include <algorithm>
#include <cassert>
#include <iterator>
#include <mutex>

#include "platform/capture.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// Blocks of up to this size have segments of their own, of up to this size too. A small output in
/// a large segment would leave the next graph's large temporary no room there.
constexpr std::size_t small_size = mib;

}  // namespace

void GraphSegment::keep_for(const Hold& capture, CUstream stream) {
  if (latest_capture_id_ == capture.capture_id) return;
  retain_in_capture(stream, shared_from_this());
  latest_capture_id_ = capture.capture_id;
}

void GraphSegment::put_temporary(StrategyBlock block, Branch branch) noexcept {
  const std::scoped_lock lock(pool_->mutex_);
  put(static_cast<std::byte*>(block.pointer), {.bytes = block.bytes, .freed_on = branch});
}

void GraphSegment::put_output(StrategyBlock block, const Fences& users) {
  const std::scoped_lock lock(pool_->mutex_);
  if (!users.empty()) forget_finished_users();
  last_users_.insert(last_users_.end(), users.begin(), users.end());
  put(static_cast<std::byte*>(block.pointer),
      {.bytes = block.bytes, .awaits_last_users = !users.empty()});
}

// If the host has no memory to note the range, it stays unused until the segment goes.
void GraphSegment::put(std::byte* start, FreeRange range) noexcept {
  assert(pool_->mutex_.is_held() && !free_.contains(start));
  attempt("keep a graph's memory for reuse", [&] {
    free_.emplace(start, range);
    if (!is_listed_) pool_->segments_.push_back(weak_from_this());
    is_listed_ = true;
  });
}

void GraphSegment::forget_finished_users() {
  assert(pool_->mutex_.is_held());
  drop_passed(last_users_);
}

// Ranges that every branch of this capture may have become alike, and alike neighbours are joined.
void GraphSegment::lift_restrictions(std::uint64_t capture_id) {
  forget_finished_users();
  for (auto next = free_.begin(); next != free_.end();) {
    const auto current = next++;
    FreeRange& range = current->second;
    if (range.freed_on.capture_id != capture_id) range.freed_on = {};
    if (last_users_.empty()) range.awaits_last_users = false;
    if (current == free_.begin()) continue;
    auto& [start, before] = *std::prev(current);
    if (start + before.bytes == current->first && before.freed_on == range.freed_on &&
        before.awaits_last_users == range.awaits_last_users) {
      before.bytes += range.bytes;
      free_.erase(current);
    }
  }
}

std::optional<GraphSegment::Run> GraphSegment::shortest_run(std::size_t bytes,
                                                            Branch branch) const noexcept {
  const auto is_usable = [&](const FreeRange& range) {
    const bool is_behind_its_user = branch.stream_key != 0 && range.freed_on == branch;
    return !range.awaits_last_users && (range.freed_on == Branch{} || is_behind_its_user);
  };
  std::optional<Run> shortest;
  for (auto next = free_.begin(); next != free_.end();) {
    Run run{.start = next->first};
    while (next != free_.end() && next->first == run.start + run.bytes && is_usable(next->second)) {
      run.bytes += (next++)->second.bytes;
    }
    if (run.bytes == 0) ++next;
    if (run.bytes >= bytes && (!shortest || run.bytes < shortest->bytes)) shortest = run;
  }
  return shortest;
}

StrategyBlock GraphSegment::cut(Run run, std::size_t bytes) noexcept {
  assert(pool_->mutex_.is_held() && bytes <= run.bytes);
  // Only a segment's last range can have a size that is not aligned.
  const std::size_t size = std::min(round_up(bytes, default_alignment), run.bytes);
  for (std::size_t done = 0; done < size;) {
    auto range = free_.extract(run.start + done);
    done += range.mapped().bytes;
    if (done <= size) continue;
    range.key() = run.start + size;
    range.mapped().bytes = done - size;
    free_.insert(std::move(range));
  }
  return {run.start, size};
}

// Visits the segments with a free range that are of the kind for a block of `bytes`.
template <class Visit>
void GraphSegments::for_each_candidate(std::size_t bytes, const Visit& visit) {
  assert(mutex_.is_held());
  for (auto next = segments_.begin(); next != segments_.end();) {
    const auto listed = next++;
    const std::shared_ptr<GraphSegment> segment = listed->lock();
    if (segment == nullptr || segment->free_.empty()) {
      if (segment != nullptr) segment->is_listed_ = false;
      segments_.erase(listed);
    } else if ((segment->bytes_ <= small_size) == (bytes <= small_size)) {
      visit(segment);
    }
  }
}

bool GraphSegments::place(BlockRecord& record, Branch branch) {
  const std::size_t bytes = record.underlying.bytes;
  const std::scoped_lock lock(mutex_);
  if (branch.capture_id != capture_id_) return false;
  std::shared_ptr<GraphSegment> best_segment;
  GraphSegment::Run best;
  for_each_candidate(bytes, [&](const std::shared_ptr<GraphSegment>& segment) {
    segment->lift_restrictions(branch.capture_id);
    const std::optional<GraphSegment::Run> run = segment->shortest_run(bytes, branch);
    if (!run || (best_segment != nullptr && best.bytes <= run->bytes)) return;
    best = *run;
    best_segment = segment;
  });
  if (best_segment == nullptr) return false;
  record.underlying = best_segment->cut(best, bytes);
  record.segment = std::move(best_segment);
  return true;
}

std::size_t GraphSegments::next_segment_size(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  // Small segments double, so that there are few to search.
  if (bytes <= small_size) return std::clamp(small_bytes_, bytes, small_size);

  std::size_t largest = 0;
  for_each_candidate(bytes, [&](const std::shared_ptr<GraphSegment>& segment) {
    if (segment->first_capture_id_ != capture_id_) largest = std::max(largest, segment->bytes_);
  });
  // Graphs that keep growing would each leave a segment behind. Doubling bounds the total.
  return std::max({bytes, expected_bytes_, bytes > largest ? 2 * largest : 0});
}

void GraphSegments::place_in_new(BlockRecord& record, std::shared_ptr<GraphSegment> segment,
                                 void* start) noexcept {
  const std::scoped_lock lock(mutex_);
  const std::size_t size =
      std::min(round_up(record.underlying.bytes, default_alignment), segment->bytes_);
  if (size < segment->bytes_) {
    segment->put(static_cast<std::byte*>(start) + size, {.bytes = segment->bytes_ - size});
  }
  if (segment->bytes_ <= small_size) small_bytes_ += segment->bytes_;
  segment->first_capture_id_ = record.capture->capture_id;
  record.underlying = {start, size};
  record.segment = std::move(segment);
}

}  // namespace quarry::detail
