#include "requests/deferred_frees.hpp"

#include <algorithm>

#include "platform/capture.hpp"
#include "platform/other_contexts.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "requests/graph_segments.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

bool is_fenced(const DeferredBlock& block) {
  return block.unfenced_streams.empty() && !block.needs_device_wait;
}

bool lasts(const std::shared_ptr<Hold>& hold) { return hold != nullptr && !hold->has_ended(); }

/// Whether the blocks that only a wait for the device can free are piling up. A few never make an
/// unrelated request wait, however large they are.
bool are_piling_up(const std::list<DeferredBlock>& blocks) {
  constexpr std::size_t few_blocks = 8;
  std::size_t count = 0;
  std::size_t bytes = 0;
  for (const DeferredBlock& block : blocks) {
    if (!block.needs_device_wait) continue;
    ++count;
    bytes += block.record.underlying.bytes;
  }
  return count > few_blocks && BatchedFrees::fill_a_batch(count, bytes);
}

}  // namespace

void DeferredFrees::free(BlockRecord record, StreamRef stream, const OtherUse& other) noexcept {
  const Epoch& epoch = strategy_.epoch();
  const Access access = epoch.access();
  if (access == Access::ended) return give_back_after_reset(record);
  const bool is_in_host_function = access == Access::not_now;

  const std::shared_ptr<Hold> other_processes = record.offer ? record.offer->hold : nullptr;
  record.offer = nullptr;
  bool may_be_held = lasts(record.capture) || lasts(other_processes);
  DeferredBlock block{.record = std::move(record)};
  const FrameworkStream* framework = framework_of(stream);
  const auto in_order = [&] {
    if (framework != nullptr) {
      // The framework may destroy its stream while the block waits.
      FrameworkStream unreachable = *framework;
      unreachable.outlives_its_blocks = false;
      block.framework_stream =
          StreamState::open(strategy_.device(), epoch, stream, false, unreachable);
    }
    block.holds.clear();
    // A pool's block need not wait for its own graph, which no other graph of the pool runs beside.
    if (lasts(block.record.capture) && block.record.segment == nullptr) {
      block.holds.push_back(block.record.capture);
    }
    if (lasts(other_processes)) block.holds.push_back(other_processes);
    if (other.fence != nullptr) block.fences.push_back(other.fence);
    if (other.stream != nullptr) block.unfenced_streams.push_back(other.stream->shared_from_this());
    block.needs_device_wait = other.is_on_any_stream;
    is_in_host_function ? free_later(block, stream) : free_in_order(block, stream);
  };
  if (attempt("order a free", in_order) || attempt("order a free again", in_order)) return;

  // With no event or no host memory to be had, all that is left is to wait for the device. That
  // does not cover a hold, so a block that may have one is kept until the allocator ends.
  if (!is_in_host_function) {
    attempt("wait for the device", [&] {
      const bool exists = framework == nullptr || framework->outlives_its_blocks;
      may_be_held = may_be_held || (exists && mode_of(epoch, stream) != StreamMode::running);
      wait_for_device(epoch);
    });
    if (!may_be_held) return give_back(block.record, CU_STREAM_LEGACY);
  }
  log(Level::error, "could not free ", block.record.bytes, " bytes at ", block.record.pointer,
      ", which stay reserved until their allocator ends");
}

// No CUDA call works in a host function, so the fences are recorded when the block is collected.
void DeferredFrees::free_later(DeferredBlock& block, StreamRef stream) {
  for (const Stream& other : block.record.other_streams) {
    block.unfenced_streams.push_back(StreamAccess::state(other)->shared_from_this());
  }
  if (StreamState* state = StreamAccess::state(stream); state == nullptr) {
    block.needs_device_wait = true;
  } else if (!block.framework_stream) {
    block.unfenced_streams.push_back(state->shared_from_this());
  }
  hold(block, nullptr);
}

void DeferredFrees::hold(DeferredBlock& block, const StreamState* reusable_on) {
  block.record.other_streams.clear();  // A borrowed one may be destroyed from now on.
  AllocatorCore::of(strategy_.allocator()).add_to_registry();
  held_blocks_.add(block, reusable_on);
}

void DeferredFrees::free_in_order(DeferredBlock& block, StreamRef stream) {
  const Epoch& epoch = strategy_.epoch();
  const BlockRecord& record = block.record;
  const StreamState* state = StreamAccess::state(stream);
  const auto is_ready = [&] { return block.holds.empty() && is_fenced(block); };
  const bool had_other_streams = !record.other_streams.empty();
  for (const Stream& other : record.other_streams) {
    if (StreamAccess::state(other) != state) add_dependency(block, other);
  }

  if (const FrameworkStream* framework = framework_of(stream)) {
    if (framework->outlives_its_blocks && mode_of(epoch, stream) == StreamMode::capturing) {
      add_capture(block, epoch, stream);
    }
  } else {
    prepare_for(stream);
    const bool is_ours = state == nullptr || state->epoch() == epoch;
    const bool is_running = is_ours && mode_of(epoch, stream) == StreamMode::running;
    if (record.per_thread_key && stream.get() == CU_STREAM_PER_THREAD &&
        (!is_running || record.per_thread_key != bare_stream_key(epoch, stream))) {
      // Another thread's default stream allocated it. The legacy stream waits for every thread's.
      add_dependency(block, Stream::legacy(strategy_.device()));
    }
    if (is_running && is_ready() && runs_in(epoch, stream)) {
      return free_behind_fences(block, stream);
    }
    add_dependency(block, stream);
  }
  if (is_ready()) return free_behind_fences(block, std::nullopt);

  const auto is_own_capture = [&](const auto& hold) { return hold == record.capture; };
  const bool is_temporary =
      std::ranges::all_of(block.holds, is_own_capture) && block.fences.empty() && is_fenced(block);
  if (is_temporary && record.segment != nullptr && !block.framework_stream) {
    return free_pooled_temporary(record, stream);
  }
  // The same capture may reuse its temporary on the one stream that used it, but not on a bare
  // handle, which may be a new stream by then. Nor if it holds guard bytes, poison, or what the
  // host wrote for the graph to read.
  const bool is_reusable = is_temporary && !had_other_streams && state != nullptr &&
                           record.segment == nullptr && record.chunk_bytes == 0 &&
                           record.capacity == 0 && !debug_.touches_blocks() &&
                           !is_host_visible(record.pointer);
  hold(block, is_reusable ? state : nullptr);
}

void DeferredFrees::free_pooled_temporary(const BlockRecord& record, StreamRef stream) {
  LastUse last_use;
  // Another thread may have given the capture up.
  if (const auto capture = held_blocks_.pooled(record.capture->capture_id)) {
    const ContextGuard guard(strategy_.epoch());
    const RelaxedCapture relaxed(strategy_.epoch());
    const StreamState* state = StreamAccess::state(stream);
    CapturePlace place{capture->number,
                       state != nullptr && record.other_streams.empty() ? state->key() : 0,
                       capture->order.point_of(stream, Edges::all)};
    for (const Stream& other : record.other_streams) {
      if (!StreamAccess::state(other)->epoch().alive()) continue;
      place.point.wait_for(capture->order.point_of(other, Edges::all));
    }
    last_use.freed_at = std::make_shared<const CapturePlace>(std::move(place));
  }
  record.segment->put(record.underlying, last_use);
  uncount(record);
}

void DeferredFrees::add_dependency(DeferredBlock& block, StreamRef stream) {
  StreamState* state = StreamAccess::state(stream);
  const Epoch epoch = state != nullptr
                          ? state->epoch()
                          : Epoch::current(device_of_stream(strategy_.device(), stream));
  if (epoch.is_host() || !epoch.alive()) return;
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) {
    const bool is_elsewhere = !runs_in(epoch, stream);
    if (is_elsewhere) block.fences.push_back(fence_in_other_context(epoch, stream));
    // The block may have been used before that context was made current, too.
    if (!is_elsewhere || is_default_stream(stream)) {
      block.fences.push_back(Fence::behind(epoch, stream));
    }
    return;
  }

  if (mode == StreamMode::capturing) {
    add_capture(block, epoch, stream);
    if (block.holds.back() == block.record.capture) return;
  }
  // Work from before the capture may still use the block, and no event can be recorded for it now.
  if (state != nullptr) {
    block.unfenced_streams.push_back(state->shared_from_this());
  } else {
    block.needs_device_wait = true;
  }
}

void DeferredFrees::add_capture(DeferredBlock& block, const Epoch& epoch, StreamRef stream) {
  const ContextGuard guard(epoch);
  block.holds.push_back(held_blocks_.capture_on(stream));
}

// `running` is the stream of the free, unless the block has a fence behind that one too.
void DeferredFrees::free_behind_fences(DeferredBlock& block, std::optional<StreamRef> running) {
  const Epoch& epoch = strategy_.epoch();
  AllocatorCore& core = AllocatorCore::of(strategy_.allocator());
  if (running && unmaps(block.record)) {
    block.fences.push_back(Fence::behind(epoch, *running));
    running.reset();
  }
  drop_passed(block.fences);
  // Guard bytes, poison and graphs are no work of a framework's stream, so they come behind all
  // work.
  GraphSegment* segment = block.record.segment.get();
  const bool is_frameworks =
      block.framework_stream && !debug_.touches_blocks() && segment == nullptr;
  if (block.framework_stream && !is_frameworks) wait_for_device(epoch);
  if (segment != nullptr) {
    if (running) block.fences.push_back(Fence::behind(epoch, *running));
    segment->outlast(block.fences);
    const RecordedBlock output{block.record.underlying, std::nullopt, block.record.segment,
                               block.captures_before};
    block.fences.empty() ? give_back_recorded(output) : add_recorded(output, block.fences);
    return uncount(block.record);
  }

  // A user's strategy can end with no flush, unless a context has it.
  const bool will_be_flushed = strategy_.builtin() != nullptr || core.contexts != 0;
  if (!block.fences.empty() && (is_frameworks || (will_be_flushed && !debug_.checker))) {
    if (running) block.fences.push_back(Fence::behind(epoch, *running));
    if (!is_frameworks) block.framework_stream.reset();
    std::ignore = strategy_.side_stream();  // It will be freed there, which must not fail.
    core.add_to_registry();                 // For a budget's parent to find.
    add_recorded({block.record.underlying, block.framework_stream}, block.fences);
    uncount(block.record);
    return collect_recorded();
  }

  const StreamRef stream = is_frameworks ? *block.framework_stream
                           : running     ? *running
                                         : strategy_.side_stream();
  for (const auto& fence : block.fences) {
    unmaps(block.record) ? fence->wait() : fence->hold_back(epoch, stream);
  }
  if (debug_.checker) {
    attempt("check a block's guards", [&] {
      BuiltinAllocator* builtin = strategy_.builtin();
      if (builtin != nullptr && builtin->is_asleep(block.record.underlying)) return;
      debug_.checker->inspect(block.record.for_checker(), stream);
    });
  }
  give_back(block.record, stream);
}

void DeferredFrees::uncount(const BlockRecord& record) noexcept {
  if (strategy_.is_budget()) live_.remove(counted_bytes(record));
}

// A part of a segment, or a block that is unmapped, comes here only when it is idle.
void DeferredFrees::give_back(const BlockRecord& record, StreamRef stream) noexcept {
  uncount(record);
  if (record.segment != nullptr) return record.segment->put(record.underlying, {});
  if (unmaps(record)) return strategy_.deallocate_idle(record.underlying);
  if (!named_blocks_.keep(record.underlying)) strategy_.deallocate(record.underlying, stream);
}

void DeferredFrees::give_back_after_reset(const BlockRecord& record) noexcept {
  uncount(record);
  if (record.segment != nullptr || named_blocks_.keep(record.underlying)) return;
  strategy_.deallocate_after_reset(record.underlying);
}

std::optional<StrategyBlock> DeferredFrees::reuse_temporary(Hold& capture, StreamRef stream,
                                                            std::size_t bytes,
                                                            std::size_t alignment) {
  const StreamState* state = StreamAccess::state(stream);
  const auto record =
      state != nullptr ? held_blocks_.reuse(capture, *state, bytes, alignment) : std::nullopt;
  if (!record) return std::nullopt;
  uncount(*record);
  return record->underlying;
}

std::shared_ptr<GraphSegment> DeferredFrees::hold_segment(StrategyBlock memory,
                                                          std::shared_ptr<GraphSegments> pool) {
  DeferredBlock block{.record = {memory.pointer, memory.bytes, memory},
                      .holds = {held_blocks_.make_hold(Hold::Kind::graphs)}};
  auto segment = std::make_shared<GraphSegment>(std::move(pool), strategy_.allocator(),
                                                memory.bytes, block.holds.front());
  hold(block, nullptr);
  return segment;
}

void DeferredFrees::return_temporary(const BlockRecord& record) noexcept {
  if (record.segment != nullptr) return record.segment->put(record.underlying, {});
  attempt("return a graph's temporary", [&] {
    // It may have been a framework's.
    DeferredBlock block{.record = record, .holds = {record.capture}, .needs_device_wait = true};
    held_blocks_.add(block, nullptr);
    if (!strategy_.is_budget()) return;
    live_.change({.bytes = static_cast<std::int64_t>(counted_bytes(record)), .frees = -1});
  });
}

bool DeferredFrees::collect(Waits when) {
  std::shared_ptr<Allocator> keeps_this_alive;
  const auto flushing = strategy_.flushes.begin();
  std::list<DeferredBlock> ended = held_blocks_.take_ended();
  const std::size_t count = ended.size();
  const AtScopeEnd put_back([&] { keeps_this_alive = held_blocks_.put_back(ended); });
  if (strategy_.epoch().has_ended()) {
    for (const DeferredBlock& block : ended) give_back_after_reset(block.record);
    ended.clear();
  }

  for (DeferredBlock& block : ended) {
    while (!block.unfenced_streams.empty()) {
      StreamState& stream = *block.unfenced_streams.back();
      std::shared_ptr<const Fence> fence = stream.fence();
      if (fence == nullptr) {
        block.needs_device_wait = block.needs_device_wait || stream.ended();
        break;
      }
      block.fences.push_back(std::move(fence));
      block.unfenced_streams.pop_back();
    }
  }
  const bool waits = when == Waits::always ? !std::ranges::all_of(ended, is_fenced)
                                           : when != Waits::never && are_piling_up(ended);
  if (waits) wait_for_device(strategy_.epoch());
  bool had_frameworks = false;
  for (auto next = ended.begin(); next != ended.end();) {
    const auto block = next++;
    if (!waits && !is_fenced(*block)) continue;
    if (when == Waits::never && block->framework_stream) continue;  // Its free may wait.
    had_frameworks = had_frameworks || block->framework_stream;
    free_behind_fences(*block, std::nullopt);
    ended.erase(block);
  }
  // A user's strategy that no context has may be about to end, with no flush to come.
  AllocatorCore& core = AllocatorCore::of(strategy_.allocator());
  if (had_frameworks && strategy_.builtin() == nullptr && core.contexts == 0) core.flush();
  return ended.size() != count;
}

bool DeferredFrees::collect_finished() {
  if (held_blocks_.has_released_blocks()) collect(Waits::never);
  if (has_recorded()) collect_recorded();
  return has_recorded() || held_blocks_.has_released_blocks();
}

void DeferredFrees::collect_everywhere() noexcept {
  if (!a_hold_has_ended || forked || !a_hold_has_ended.exchange(false)) return;
  attempt("take back held memory", [] {
    for (const auto& each : all_allocators()) {
      AllocatorCore& core = AllocatorCore::of(*each);
      if (core.strategy.epoch().is_in_host_function()) {
        a_hold_has_ended = true;
      } else {
        core.deferred_frees.collect(Waits::if_they_pile_up);
      }
    }
  });
}

void DeferredFrees::add_recorded(const RecordedBlock& block, const Fences& fences) {
  const std::scoped_lock lock(recorded_mutex_);
  recorded_.add(block, fences);
  has_recorded_ = true;
}

void DeferredFrees::collect_recorded() noexcept {
  std::vector<RecordedBlock> finished;
  attempt("look at a recorded stream", [&] {
    const std::scoped_lock lock(recorded_mutex_);
    recorded_.take_finished(Waiting<RecordedBlock>::all,
                            [&](const RecordedBlock& block) { finished.push_back(block); });
    has_recorded_ = !recorded_.empty();
  });
  for (const RecordedBlock& block : finished) give_back_recorded(block);
}

bool DeferredFrees::flush_recorded() noexcept {
  if (!has_recorded_) return false;
  const auto flushing = strategy_.flushes.begin();
  std::unique_lock lock(recorded_mutex_);
  Waiting<RecordedBlock> blocks = std::exchange(recorded_, {});
  has_recorded_ = false;
  lock.unlock();
  if (blocks.empty()) return false;
  const auto wait = [&](const PendingWork& work) {
    if (attempt("wait for a block's user", [&] { work.wait(); })) return;
    attempt("wait for the device", [&] { wait_for_device(strategy_.epoch()); });
  };
  blocks.take_all(wait, [&](const RecordedBlock& block) { give_back_recorded(block); });
  return true;
}

void DeferredFrees::give_back_recorded(const RecordedBlock& block) noexcept {
  if (block.segment) {
    if (const auto segment = block.segment->lock()) {
      segment->put(block.underlying, {.captures_before = block.captures_before});
    }
    return;
  }
  if (named_blocks_.keep(block.underlying)) return;
  if (!block.framework_stream || !strategy_.epoch().alive()) {
    return strategy_.deallocate_idle(block.underlying);
  }
  strategy_.deallocate(block.underlying, *block.framework_stream);
}

void DeferredFrees::prepare_for(StreamRef stream) {
  if (stream.get() != CU_STREAM_PER_THREAD || callback_thread_started_) return;
  start_callback_thread(strategy_.epoch(), strategy_.side_stream());
  callback_thread_started_ = true;
}

}  // namespace quarry::detail
