// How a freed block gets back to its strategy when other streams, or graphs, have a claim on it.

#include <algorithm>

#include "core/census.hpp"
#include "core/supervisor.hpp"
#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

bool only_fences_remain(const Hold& hold) { return hold.states.empty() && !hold.needs_drain; }

}  // namespace

void Supervisor::release(Entry entry, StreamRef stream) noexcept {
  if (!epoch_.alive()) return abandon(entry);
  const Extent extent = entry.extent;
  const bool was_in_graph = entry.capture != nullptr && !entry.capture->gone;
  const std::vector<Stream> others = std::move(entry.other_streams);
  Hold hold{.entry = std::move(entry)};
  const auto in_order = [&] { release_in_order(hold, others, stream); };
  if (attempt("order a free", in_order) || attempt("order a free again", in_order)) return;

  // With no event or no host memory to be had, waiting for everything is the way left. That does
  // not cover a graph, so a block that one may use stays out until the allocator ends.
  bool may_be_in_graph = was_in_graph;
  attempt("wait for the device", [&] {
    may_be_in_graph = may_be_in_graph || mode_of(epoch_, stream) != StreamMode::running;
    drain_device(epoch_);
  });
  if (!may_be_in_graph) give(extent, CU_STREAM_LEGACY);
}

void Supervisor::release_in_order(Hold& hold, std::span<const Stream> others, StreamRef stream) {
  if (stream.get() == CU_STREAM_PER_THREAD) expect_threads_to_end();
  const Entry& entry = hold.entry;
  const StreamState* state = StreamAccess::state(stream);
  const bool is_ours = state == nullptr || state->epoch() == epoch_;
  const bool is_running = is_ours && mode_of(epoch_, stream) == StreamMode::running;

  if (entry.capture != nullptr && !entry.capture->gone) hold.graphs.push_back(entry.capture);
  for (const Stream& other : others) await(hold, other);
  if (entry.per_thread_key && stream.get() == CU_STREAM_PER_THREAD &&
      (!is_running || entry.per_thread_key != bare_stream_key(epoch_, stream))) {
    // The same name, but another thread's stream. The legacy stream follows every thread's.
    await(hold, Stream::legacy(device_));
  }
  if (is_running && hold.graphs.empty() && only_fences_remain(hold)) return give_back(hold, stream);

  await(hold, stream);
  if (hold.graphs.empty() && only_fences_remain(hold)) return give_back(hold, side_stream());

  // A bare handle may be a new stream by the next request. Guards must stay as they are, and so
  // must what the host has written for the graph to read.
  const bool is_temporary =
      !is_running && hold.fences.empty() && others.empty() && only_fences_remain(hold);
  if (is_temporary && state != nullptr && !checker_ && !poisons_ && !traits_.host_visible) {
    return holds_.add_reusable(hold, *state, strategy_.weak_from_this().lock());
  }
  holds_.add(hold, strategy_.weak_from_this().lock());
}

void Supervisor::await(Hold& hold, StreamRef stream) {
  StreamState* state = StreamAccess::state(stream);
  const Epoch epoch = state != nullptr ? state->epoch() : epoch_;
  if (epoch.is_host() || !epoch.alive()) return;
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) return hold.fences.push_back(Fence::behind(epoch, stream));

  if (mode == StreamMode::capturing) {
    const ContextGuard guard(epoch);
    hold.graphs.push_back(holds_.capture_on(stream));
    if (hold.graphs.back() == hold.entry.capture) return;
  }
  // Work from before the capture may still use the block, and no event can get behind it now.
  if (state != nullptr) {
    hold.states.push_back(state->shared_from_this());
  } else {
    hold.needs_drain = true;
  }
}

void Supervisor::give_back(const Hold& hold, StreamRef stream) {
  for (const auto& fence : hold.fences) fence->hold_back(epoch_, stream);
  if (checker_) attempt("check a block's guards", [&] { checker_->inspect(hold.entry, stream); });
  give(hold.entry.extent, stream);
}

void Supervisor::abandon(const Entry& entry) noexcept {
  // What a reset has not taken, the strategy gives back when it is destroyed.
  if (traits_.free_after_reset != nullptr) traits_.free_after_reset(device_, entry.extent.pointer);
  if (counts_blocks_) budget_.unreserve(round_up(entry.extent.bytes, granule));
}

void Supervisor::collect_from_graphs(bool may_drain) {
  std::shared_ptr<Allocator> owner;
  std::list<Hold> ended = holds_.take_ended();
  const Rollback put_back([&] { owner = holds_.put_back(ended); });
  if (!epoch_.alive()) {
    for (const Hold& hold : ended) abandon(hold.entry);
    return ended.clear();
  }

  for (Hold& hold : ended) {
    while (!hold.states.empty()) {
      std::shared_ptr<const Fence> fence = hold.states.back()->fence();
      if (fence == nullptr) break;
      hold.fences.push_back(std::move(fence));
      hold.states.pop_back();
    }
  }
  const bool drain = may_drain && !std::ranges::all_of(ended, only_fences_remain);
  if (drain) drain_device(epoch_);
  for (auto next = ended.begin(); next != ended.end();) {
    const auto hold = next++;
    if (!drain && !only_fences_remain(*hold)) continue;
    give_back(*hold, side_stream());
    ended.erase(hold);
  }
}

void Supervisor::collect_from_all_graphs() noexcept {
  if (!a_graph_has_gone || forked || !a_graph_has_gone.exchange(false)) return;
  attempt("take back a graph's memory", [] {
    for (const auto& allocator : census()) of(*allocator).collect_from_graphs(false);
  });
}

}  // namespace quarry::detail
