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

bool is_in_graph(const BlockRecord& record) {
  return record.capture != nullptr && !record.capture->destroyed;
}

}  // namespace

void DeferredFrees::free(BlockRecord record, StreamRef stream) noexcept {
  const Epoch& epoch = strategy_.epoch();
  const StrategyBlock underlying = record.underlying;
  if (!epoch.alive()) return strategy_.deallocate_after_reset(underlying);
  bool may_be_in_graph = is_in_graph(record);
  const std::vector<Stream> others = std::move(record.other_streams);
  DeferredBlock block{.record = std::move(record)};
  const auto in_order = [&] { free_in_order(block, others, stream); };
  if (attempt("order a free", in_order) || attempt("order a free again", in_order)) return;

  // With no event or no host memory to be had, all that is left is to wait for the device. That
  // does not cover a graph, so a block that one may use is kept until the allocator ends.
  attempt("wait for the device", [&] {
    may_be_in_graph = may_be_in_graph || mode_of(epoch, stream) != StreamMode::running;
    wait_for_device(epoch);
  });
  if (!may_be_in_graph) strategy_.deallocate(underlying, CU_STREAM_LEGACY);
}

void DeferredFrees::free_in_order(DeferredBlock& block, std::span<const Stream> others,
                                  StreamRef stream) {
  prepare_for(stream);
  const Epoch& epoch = strategy_.epoch();
  const BlockRecord& record = block.record;
  const StreamState* state = StreamAccess::state(stream);
  const bool is_ours = state == nullptr || state->epoch() == epoch;
  const bool is_running = is_ours && mode_of(epoch, stream) == StreamMode::running;
  const auto is_ready = [&] { return block.graphs.empty() && is_fenced(block); };

  if (is_in_graph(record)) block.graphs.push_back(record.capture);
  for (const Stream& other : others) add_dependency(block, other);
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
  const bool is_temporary =
      !is_running && block.fences.empty() && others.empty() && is_fenced(block);
  const bool is_reusable = is_temporary && state != nullptr && !debug_.checker && !debug_.poisons &&
                           !strategy_.traits().host_visible;
  graph_blocks_.add(block, is_reusable ? state : nullptr);
}

void DeferredFrees::add_dependency(DeferredBlock& block, StreamRef stream) {
  StreamState* state = StreamAccess::state(stream);
  const Epoch epoch = state != nullptr ? state->epoch() : strategy_.epoch();
  if (epoch.is_host() || !epoch.alive()) return;
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) return block.fences.push_back(Fence::behind(epoch, stream));

  if (mode == StreamMode::capturing) {
    const ContextGuard guard(epoch);
    block.graphs.push_back(graph_blocks_.capture_on(stream));
    if (block.graphs.back() == block.record.capture) return;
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
  std::shared_ptr<Allocator> keeps_this_alive;
  std::list<DeferredBlock> ended = graph_blocks_.take_ended();
  const Rollback put_back([&] { keeps_this_alive = graph_blocks_.put_back(ended); });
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
  const bool waits = may_wait && !std::ranges::all_of(ended, is_fenced);
  if (waits) wait_for_device(strategy_.epoch());
  for (auto next = ended.begin(); next != ended.end();) {
    const auto block = next++;
    if (!waits && !is_fenced(*block)) continue;
    free_behind_fences(*block, strategy_.side_stream());
    ended.erase(block);
  }
}

void DeferredFrees::collect_everywhere() noexcept {
  if (!a_graph_was_destroyed || forked || !a_graph_was_destroyed.exchange(false)) return;
  attempt("take back a graph's memory", [] {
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
