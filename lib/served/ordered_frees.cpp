#include "served/ordered_frees.hpp"

#include <vector>

#include "platform/capture.hpp"
#include "platform/waiting.hpp"
#include "requests/allocator_core.hpp"
#include "support/lazy.hpp"

namespace quarry::detail::served {
namespace {

/// Freed blocks from before a reset. Their pool has no fences any more, so they wait here.
struct Survivors {
  static Survivors& get() {
    static constinit Lazy<Survivors> instance;
    return instance.get();
  }

  static inline constinit std::atomic<bool> exist{false};
  Mutex mutex;
  Waiting<RawRecord> blocks;
};

bool is_survivor(const RawRecord& block) noexcept {
  return !block.requests->is_calm() && block.requests->epoch().has_ended() &&
         block.origin == RawOrigin::stream_ordered && block.requests->survives_reset();
}

void count_free(const RawRecord& block) noexcept {
  if (block.origin != RawOrigin::stream_ordered) return;
  ServedGpu::of(block.device()).surplus.note_free(block.bytes);
}

/// No request will come to its pool again, so that keeps nothing.
void give_back_survivor(const RawRecord& block) noexcept {
  block.requests->deallocate_behind({block.pointer, block.bytes},
                                    {.origin = AllocatingStream{*block.stream, block.bare_key}});
  StrategyCalls& strategy = AllocatorCore::of(*block.binding->allocator).strategy;
  const std::shared_lock running(ServedGpu::of(block.device()).ending);
  if (!strategy.can_trim() || strategy.builtin() == nullptr) return;
  attempt("give back memory from before a reset", [&] {
    const ContextGuard guard(strategy.epoch());
    const RelaxedCapture relaxed(strategy.epoch());
    strategy.builtin()->trim_without_waiting(SIZE_MAX, 0);
  });
}

/// Null once the stream has been waited for instead, as in a context that Quarry does not serve.
std::shared_ptr<const Fence> fence_or_wait(const ServedStream& on) noexcept {
  std::shared_ptr<const Fence> fence;
  if (on.gpu != nullptr) {
    attempt("order a free",
            [&] { fence = Fence::behind(Epoch::current(on.gpu->device()), on.stream); });
  }
  if (fence == nullptr) driver.cuStreamSynchronize(on.stream);
  return fence;
}

void free_survivor(const RawRecord& block, const std::shared_ptr<const Fence>& fence) {
  ServedGpu::of(block.device()).surplus.note_free_elsewhere(block.bytes);
  if (fence == nullptr) return give_back_survivor(block);
  Survivors& survivors = Survivors::get();
  const std::scoped_lock lock(survivors.mutex);
  survivors.blocks.add(block, Fences{fence});
  Survivors::exist = true;
}

}  // namespace

// If the block had no users, its stream may not have come to the allocation, and may still be at
// work on an earlier block in its place.
void free_at_once(const RawRecord& block) noexcept {
  if (is_survivor(block)) return free_survivor(block, nullptr);
  OtherUse use{.origin = AllocatingStream{*block.stream, block.bare_key}};
  attempt("find a block's stream", [&] {
    // The legacy stream waits for each thread's default one.
    use.stream = is_default_stream(*block.stream)
                     ? StreamAccess::state(Stream::legacy(block.device()))
                     : StreamAccess::state(*block.stream);
  });
  use.is_on_any_stream = use.stream == nullptr;
  block.requests->deallocate_behind({block.pointer, block.bytes}, use);
  count_free(block);
  Surplus::note_wait();
}

void free_in_order(const RawRecord& block, const ServedStream& on) {
  if (is_survivor(block)) return free_survivor(block, fence_or_wait(on));
  // Quarry takes a default stream for that of the block's own GPU, which this one may not be.
  if (is_default_stream(on.stream) && on.gpu != &ServedGpu::of(block.device())) {
    block.requests->deallocate_behind({block.pointer, block.bytes}, {.fence = fence_or_wait(on)});
  } else {
    block.requests->deallocate(block.pointer, block.bytes, on.stream);
  }
  count_free(block);
}

void collect_survivors() noexcept {
  if (!Survivors::exist.load(std::memory_order_relaxed)) return;
  std::vector<RawRecord> finished;
  attempt("look at blocks from before a reset", [&] {
    Survivors& survivors = Survivors::get();
    const std::scoped_lock lock(survivors.mutex);
    survivors.blocks.take_finished(Waiting<RawRecord>::all,
                                   [&](const RawRecord& block) { finished.push_back(block); });
    Survivors::exist = !survivors.blocks.empty();
  });
  for (const RawRecord& block : finished) give_back_survivor(block);
}

bool wait_for_survivors() {
  if (!Survivors::exist) return false;
  std::unique_lock lock(Survivors::get().mutex);
  const std::vector<PendingWork> works = Survivors::get().blocks.pending_work();
  lock.unlock();
  for (const PendingWork& work : works) work.wait();
  collect_survivors();
  return true;
}

}  // namespace quarry::detail::served
