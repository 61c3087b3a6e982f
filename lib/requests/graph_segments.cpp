#include "requests/graph_segments.hpp"

#include <algorithm>
#include <cassert>
#include <iterator>
#include <mutex>

#include "platform/capture.hpp"
#include "requests/recovery.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

/// Blocks of up to this size keep out of large segments while there is other memory. A small output
/// in a large segment would leave the next graph's large temporary no room there.
constexpr std::size_t small_size = mib;

/// A request gives up after this many gaps of over twice its size, so that its time stays level.
constexpr std::size_t most_loose_gaps = 64;

}  // namespace

bool LastUse::allows(const CapturePlace& request) const noexcept {
  if (request.capture > captures_before) return true;
  if (freed_at == nullptr || freed_at->capture != request.capture) return false;
  return (request.stream_key != 0 && request.stream_key == freed_at->stream_key) ||
         request.point.is_behind(freed_at->point);
}

GraphSegment::GraphSegment(std::shared_ptr<GraphSegments> pool, const Allocator& allocator,
                           std::size_t bytes, std::shared_ptr<Hold> hold) noexcept
    : pool_(std::move(pool)), allocator_(&allocator), bytes_(bytes), hold_(std::move(hold)) {
  if (bytes_ > small_size) ++pool_->large_segments_;
}

GraphSegment::~GraphSegment() {
  if (bytes_ > small_size) --pool_->large_segments_;
  {
    const std::scoped_lock lock(pool_->mutex_);
    while (!gaps_.empty()) remove_gap(gaps_.begin()->first);
  }
  hold_->end(std::move(last_users_));
}

void GraphSegment::keep_for(const Hold& capture, CUstream stream) {
  if (latest_capture_id_ == capture.capture_id) return;
  retain_in_capture(stream, shared_from_this());
  latest_capture_id_ = capture.capture_id;
}

void GraphSegment::outlast(const Fences& users) {
  const std::scoped_lock lock(users_mutex_);
  drop_passed(last_users_);
  last_users_.insert(last_users_.end(), users.begin(), users.end());
}

// If the host has no memory to note a gap, it stays unused until the segment goes.
void GraphSegment::put(StrategyBlock block, const LastUse& last_use) noexcept {
  const std::scoped_lock lock(pool_->mutex_);
  auto* start = static_cast<std::byte*>(block.pointer);
  std::byte* end = start + block.bytes;
  assert(!free_.contains(start));
  attempt("keep a graph's memory for reuse", [&] {
    free_.emplace(start, FreeRange{block.bytes, last_use});
    if (const auto after = gaps_.find(end); after != gaps_.end()) {
      end += after->second;
      remove_gap(after->first);
    }
    if (auto before = gaps_.lower_bound(start); before != gaps_.begin()) {
      --before;
      if (before->first + before->second == start) remove_gap(start = before->first);
    }
    add_gap(start, end - start);
  });
}

void GraphSegment::add_gap(std::byte* start, std::size_t bytes) {
  assert(pool_->mutex_.is_held());
  if (bytes == 0) return;
  gaps_.emplace(start, bytes);
  pool_->gaps_.emplace(std::tuple(allocator_, bytes, start), this);
}

void GraphSegment::remove_gap(std::byte* start) noexcept {
  assert(pool_->mutex_.is_held());
  pool_->gaps_.erase({allocator_, gaps_.extract(start).mapped(), start});
}

// The first place in a gap where `request` may have `bytes`, or null. Counts each range in `steps`.
std::byte* GraphSegment::find_room(std::byte* gap, std::size_t bytes, const CapturePlace& request,
                                   std::size_t& steps) const noexcept {
  const std::byte* end = gap + gaps_.find(gap)->second;
  std::byte* start = gap;
  for (auto range = free_.find(gap); start + bytes <= end; ++range, ++steps) {
    std::byte* range_end = range->first + range->second.bytes;
    if (!range->second.last_use.allows(request)) start = range_end;
    if (start + bytes <= range_end) return start;
  }
  return nullptr;
}

StrategyBlock GraphSegment::cut(std::byte* gap, StrategyBlock block) noexcept {
  auto* start = static_cast<std::byte*>(block.pointer);
  std::byte* gap_end = gap + gaps_.find(gap)->second;
  // Only a segment's last range can have a size that is not aligned.
  std::byte* end = std::min(start + round_up(block.bytes, default_alignment), gap_end);
  for (std::byte* next = start; next < end;) {
    auto range = free_.extract(next);
    next += range.mapped().bytes;
    if (next <= end) continue;
    range.key() = end;
    range.mapped().bytes = next - end;
    free_.insert(std::move(range));
  }
  remove_gap(gap);
  attempt("keep a graph's memory for reuse", [&] {
    add_gap(gap, start - gap);
    add_gap(end, gap_end - end);
  });
  return {start, static_cast<std::size_t>(end - start)};
}

bool GraphSegments::place(BlockRecord& record, const Allocator& allocator,
                          const CapturePlace& request, Fit fit) noexcept {
  const std::size_t bytes = record.underlying.bytes;
  if (bytes > largest_request) return false;
  std::size_t steps = 0;
  const AtScopeEnd report(
      [&] { log(Level::trace, "graph pool looked for ", bytes, " bytes, in steps: ", steps); });
  const std::scoped_lock lock(mutex_);
  std::size_t loose_gaps = 0;
  for (auto next = gaps_.lower_bound({&allocator, bytes, nullptr}); next != gaps_.end(); ++next) {
    const auto [owner, gap_bytes, gap] = next->first;
    if (owner != &allocator) break;
    ++steps;
    GraphSegment& segment = *next->second;
    std::size_t taken = bytes;
    if (fit == Fit::close) {
      if (gap_bytes > 2 * bytes && ++loose_gaps > most_loose_gaps) break;
      // A capture reuses its own new memory as it would with no pool: whole, and for a block of at
      // least half the size. Cutting that up could leave it needing more than with no pool.
      const bool is_own = segment.made_for_ == request.capture;
      const bool is_small_in_large = bytes <= small_size && segment.bytes_ > small_size;
      if ((is_own || is_small_in_large) && segment.bytes_ > 2 * bytes) continue;
      if (is_own) taken = gap_bytes;
    }
    std::byte* start = segment.find_room(gap, taken, request, steps);
    if (start == nullptr) continue;
    record.segment = segment.weak_from_this().lock();
    if (record.segment == nullptr) continue;  // Its destructor is waiting for the mutex.
    record.underlying = segment.cut(gap, {start, taken});
    return true;
  }
  return false;
}

std::size_t GraphSegments::next_segment_size(std::size_t bytes) const noexcept {
  return bytes > small_size && large_segments_ == 0 ? std::max(bytes, expected_bytes_) : bytes;
}

void GraphSegments::place_in_new(BlockRecord& record, std::shared_ptr<GraphSegment> segment,
                                 void* start, const CapturePlace& request) noexcept {
  const std::size_t size =
      std::min(round_up(record.underlying.bytes, default_alignment), segment->bytes_);
  // No other thread can find the segment before it has a gap.
  if (segment->bytes_ == record.underlying.bytes && segment->bytes_ != expected_bytes_) {
    segment->made_for_ = request.capture;
  }
  if (size < segment->bytes_) {
    segment->put({static_cast<std::byte*>(start) + size, segment->bytes_ - size},
                 {.captures_before = 0});
  }
  record.underlying = {start, size};
  record.segment = std::move(segment);
}

}  // namespace quarry::detail
