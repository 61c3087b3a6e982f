#include "core/deferred_frees.hpp"

#include <algorithm>

#include "core/allocator_core.hpp"
#include "core/registry.hpp"
#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

bool is_fenced(const DeferredBlock& block) {
  return block.unfenced_streams.empty() && !block.needs_device_wait;
}

bool lasts(const std::shared_ptr<const Hold>& hold) { return hold != nullptr && !hold->has_ended; }

bool fill_a_batch(const std::list<DeferredBlock>& blocks) {
  std::size_t count = 0;
  std::size_t bytes = 0;
  for (const DeferredBlock& block : blocks) {
    if (!block.needs_device_wait) continue;
    ++count;
    bytes += block.record.underlying.bytes;
  }
  return count >= BatchedFrees::most_blocks || bytes >= BatchedFrees::most_bytes;
}

}  // namespace

void DeferredFrees::free(BlockRecord record, StreamRef stream, bool on_every_stream) noexcept {
  const Epoch& epoch = strategy_.epoch();
  const StrategyBlock underlying = record.underlying;
  const bool is_in_host_function = epoch.is_in_host_function();
  if (!is_in_host_function && !epoch.alive()) return strategy_.deallocate_after_reset(underlying);

  const std::shared_ptr<const Hold> other_processes = record.offer ? record.offer->hold : nullptr;
  record.offer = nullptr;
  bool may_be_held = lasts(record.capture) || lasts(other_processes);
  DeferredBlock block{.record = std::move(record)};
  const auto in_order = [&] {
    block.holds.clear();
    for (const auto& hold : {block.record.capture, other_processes}) {
      if (lasts(hold)) block.holds.push_back(hold);
    }
    block.needs_device_wait = is_in_host_function && on_every_stream;
    is_in_host_function ? free_later(block, stream) : free_in_order(block, stream);
  };
  if (attempt("order a free", in_order) || attempt("order a free again", in_order)) return;
  if (is_in_host_function) return;

  // With no event or no host memory to be had, all that is left is to wait for the device. That
  // does not cover a hold, so a block that may have one is kept until the allocator ends.
  attempt("wait for the device", [&] {
    may_be_held = may_be_held || mode_of(epoch, stream) != StreamMode::running;
    wait_for_device(epoch);
  });
  if (!may_be_held) strategy_.deallocate(underlying, CU_STREAM_LEGACY);
}

// No CUDA call works in a host function. The record keeps the streams alive, since they could not
// be destroyed here either.
void DeferredFrees::free_later(DeferredBlock& block, StreamRef stream) {
  std::vector<Stream>& streams = block.record.other_streams;
  if (const StreamState* state = StreamAccess::state(stream)) {
    streams.push_back(state->share());
  } else {
    block.needs_device_wait = true;
  }
  for (const Stream& each : streams) {
    block.unfenced_streams.push_back(StreamAccess::state(each)->shared_from_this());
  }
  hold(block, nullptr);
}

void DeferredFrees::hold(DeferredBlock& block, const StreamState* reusable_on) {
  AllocatorCore::of(strategy_.allocator()).add_to_registry();
  held_blocks_.add(block, reusable_on);
}

void DeferredFrees::free_in_order(DeferredBlock& block, StreamRef stream) {
  prepare_for(stream);
  const Epoch& epoch = strategy_.epoch();
  const BlockRecord& record = block.record;
  const StreamState* state = StreamAccess::state(stream);
  const bool is_ours = state == nullptr || state->epoch() == epoch;
  const bool is_running = is_ours && mode_of(epoch, stream) == StreamMode::running;
  const auto is_ready = [&] { return block.holds.empty() && is_fenced(block); };

  const bool only_its_graph_holds_it = block.holds.size() == 1 && block.holds[0] == record.capture;
  for (const Stream& other : record.other_streams) add_dependency(block, other);
  if (record.per_thread_key && stream.get() == CU_STREAM_PER_THREAD &&
      (!is_running || record.per_thread_key != bare_stream_key(epoch, stream))) {
    // Another thread's default stream allocated it. The legacy stream waits for every thread's.
    add_dependency(block, Stream::legacy(strategy_.device()));
  }
  if (is_running && is_ready()) return free_behind_fences(block, stream);

  add_dependency(block, stream);
  if (is_ready()) return free_behind_fences(block, strategy_.side_stream());

  // The same capture may reuse its temporary, but not on a bare handle, which may be a new stream
  // by then. Nor if it holds guard bytes, poison, or what the host wrote for the graph to read.
  const bool is_temporary = only_its_graph_holds_it && !is_running && block.fences.empty() &&
                            record.other_streams.empty() && is_fenced(block);
  const bool is_reusable = is_temporary && state != nullptr && !debug_.checker && !debug_.poisons &&
                           !is_host_visible(record.pointer);
  block.record.other_streams.clear();
  hold(block, is_reusable ? state : nullptr);
}

void DeferredFrees::add_dependency(DeferredBlock& block, StreamRef stream) {
  StreamState* state = StreamAccess::state(stream);
  const Epoch epoch = state != nullptr ? state->epoch() : strategy_.epoch();
  if (epoch.is_host() || !epoch.alive()) return;
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) return block.fences.push_back(Fence::behind(epoch, stream));

  if (mode == StreamMode::capturing) {
    const ContextGuard guard(epoch);
    block.holds.push_back(held_blocks_.capture_on(stream));
    if (block.holds.back() == block.record.capture) return;
  }
  // Work from before the capture may still use the block, and no event can be recorded for it now.
  if (state != nullptr) {
    block.unfenced_streams.push_back(state->shared_from_this());
  } else {
    block.needs_device_wait = true;
  }
}

void DeferredFrees::free_behind_fences(const DeferredBlock& block, StreamRef stream) {
  for (const auto& fence : block.fences) fence->hold_back(strategy_.epoch(), stream);
  if (debug_.checker) {
    attempt("check a block's guards", [&] { debug_.checker->inspect(block.record, stream); });
  }
  strategy_.deallocate(block.record.underlying, stream);
}

void DeferredFrees::collect(bool may_wait) {
  if (strategy_.epoch().is_in_host_function()) {
    a_hold_has_ended = true;
    return;
  }
  std::shared_ptr<Allocator> keeps_this_alive;
  std::list<DeferredBlock> ended = held_blocks_.take_ended();
  const Rollback put_back([&] { keeps_this_alive = held_blocks_.put_back(ended); });
  if (!strategy_.epoch().alive()) {
    for (const auto& block : ended) strategy_.deallocate_after_reset(block.record.underlying);
    return ended.clear();
  }

  for (DeferredBlock& block : ended) {
    while (!block.unfenced_streams.empty()) {
      std::shared_ptr<const Fence> fence = block.unfenced_streams.back()->fence();
      if (fence == nullptr) break;
      block.fences.push_back(std::move(fence));
      block.unfenced_streams.pop_back();
    }
  }
  const bool waits = may_wait ? !std::ranges::all_of(ended, is_fenced) : fill_a_batch(ended);
  if (waits) wait_for_device(strategy_.epoch());
  for (auto next = ended.begin(); next != ended.end();) {
    const auto block = next++;
    if (!waits && !is_fenced(*block)) continue;
    free_behind_fences(*block, strategy_.side_stream());
    ended.erase(block);
  }
}

void DeferredFrees::collect_everywhere() noexcept {
  if (!a_hold_has_ended || forked || !a_hold_has_ended.exchange(false)) return;
  attempt("take back held memory", [] {
    for (const auto& each : all_allocators()) {
      AllocatorCore::of(*each).deferred_frees.collect(false);
    }
  });
}

void DeferredFrees::prepare_for(StreamRef stream) {
  if (stream.get() != CU_STREAM_PER_THREAD || callback_thread_started_) return;
  start_callback_thread(strategy_.epoch(), strategy_.side_stream());
  callback_thread_started_ = true;
}

}  // namespace quarry::detail
