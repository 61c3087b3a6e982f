#include "requests/allocator_core.hpp"

#include <quarry/error.hpp>

#include "platform/barrier.hpp"
#include "platform/sharing_hooks.hpp"
#include "process/environment_spec.hpp"
#include "process/registry.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

void report_leaks(const AllocatorCore& core) noexcept {
  if (forked || !core.debug.checker) return;
  attempt("report leaks", [&] { core.debug.checker->report_leaks(core.blocks.possible_leaks()); });
}

/// Runs after the program's own static objects, and so their buffers, are gone.
[[gnu::destructor]] void report_leaks_at_exit() {
  if (forked) return;
  attempt("look for leaks", [] {
    for (const auto& allocator : all_allocators()) report_leaks(AllocatorCore::of(*allocator));
  });
}

/// Leaves alone each option that `options` does not name. A trace is added to any earlier one.
void apply_debug_options(AllocatorCore& core, const Spec& options, Device traced_as) {
  DebugOptions& debug = core.debug;
  debug.poisons = options.flag("poison").value_or(debug.poisons);
  if (!options.flag("check").value_or(debug.checker.has_value())) {
    debug.checker.reset();
  } else if (!debug.checker) {
    debug.checker.emplace(core.strategy.epoch());
  }
  if (const auto path = trace_path(options)) {
    if (!debug.tracer) debug.tracer.emplace(core.reserved.away);
    debug.tracer->add_file(*path, trace_limit(options), traced_as);
  }
  core.requests.close_fast_path();
}

}  // namespace

AllocatorCore::AllocatorCore(Allocator& allocator, Device device, bool counts_blocks)
    : strategy(allocator, device, reserved, counts_blocks), held_blocks(allocator) {}

AllocatorCore::~AllocatorCore() { report_leaks(*this); }

void AllocatorCore::configure(const Spec& options, std::optional<std::size_t> limit) {
  if (live.stats().allocations != 0) {
    throw InvalidArgument("the strategy " + options.name() +
                          " must make a new allocator, not one in use");
  }
  if (strategy.builtin() != nullptr && !is_from_spec) follow_environment();
  spec = options.to_string();
  is_from_spec = true;
  if (limit) strategy.allocator().set_limit(limit);
  apply_debug_options(*this, options, strategy.device());
  add_to_registry();
  log(Level::info, "made the allocator ", spec, " on ", strategy.device().to_string());
}

// Pinned memory is traced as the host's, to keep it out of a replay of the GPU's requests.
void AllocatorCore::follow_environment() {
  with_environment_spec(
      [&](const Spec& options) { apply_debug_options(*this, options, strategy.memory_device()); });
}

void AllocatorCore::trim(std::size_t kept_bytes) {
  if (!strategy.can_trim()) strategy.epoch().require("allocator");
  DeferredFrees::collect_everywhere();
  recovery.flush_budgets();
  recovery.take_back_freed_blocks();
  batched_frees.trim();
  strategy.trim(kept_bytes);
  recall_from_other_processes();  // They may have the chunks that were just released.
}

bool AllocatorCore::flush() noexcept {
  if (strategy.epoch().forbids_calls()) return false;
  const bool had_recorded = deferred_frees.flush_recorded();  // Those may join the kept ones.
  const bool had_named = named_blocks.release();
  const bool had_kept = strategy.release_kept_blocks();
  const bool had_batch = batched_frees.flush();
  return strategy.driver_blocks().trim() || had_batch || had_recorded || had_named || had_kept;
}

bool AllocatorCore::is_budget_of(const AllocatorCore& other) const noexcept {
  const AllocatorCore* parent = strategy.traits().parent;
  return parent != nullptr && (parent == &other || parent->is_budget_of(other));
}

void AllocatorCore::open_to_peers() {
  if (is_open_to_peers || strategy.device().is_host()) return;
  const auto open = [](Allocator& allocator, Device peer) {
    attempt("open memory to another GPU", [&] { allocator.enable_peer_access(peer); });
  };
  std::vector<std::shared_ptr<Allocator>> others = all_allocators();  // They must end unlocked.
  const auto is_peer = [&](const auto& other) {
    return of(*other).is_open_to_peers && other->device() != strategy.device();
  };
  if (std::ranges::any_of(others, is_peer))
    forbid_barriers();  // It may wait, so not under the lock.
  others.clear();
  const auto lock = lock_for_creation();
  add_to_registry();
  others = all_allocators();
  for (const auto& other : others) {
    if (!of(*other).is_open_to_peers) continue;
    open(strategy.allocator(), other->device());
    open(*other, strategy.device());
  }
  is_open_to_peers = true;
}

void AllocatorCore::add_to_registry() {
  if (in_registry) return;
  const LockedRegistry registry;
  if (in_registry) return;
  auto& allocators = registry->on(strategy.device()).allocators;
  std::erase_if(allocators, [](const auto& each) { return each.expired(); });
  allocators.push_back(strategy.allocator().weak_from_this());
  in_registry = true;
}

}  // namespace quarry::detail
