// A device's default pool outlasts its users, with a small cache, so that a program with a context
// for each request does not pay for a new pool each time. To each new user it looks newly made.

#include <memory>
#include <string>
#include <utility>

#include <quarry/strategy.hpp>

#include "process/environment_spec.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "requests/summary.hpp"
#include "strategies/builtin.hpp"
#include "strategies/spec_checks.hpp"
#include "support/log.hpp"

namespace quarry {
namespace {

using detail::AllocatorCore;
using detail::LockedRegistry;

constexpr std::size_t kept_bytes = 128 * detail::mib;

/// The strategy and its own options in `QUARRY_ALLOCATOR` are for GPUs. The host device only checks
/// them, so that a slip shows on a machine without a GPU too.
std::shared_ptr<Allocator> make_from_environment(Device device) {
  std::shared_ptr<Allocator> allocator;
  detail::with_environment_spec([&](const Spec& spec) {
    if (device.is_host()) return detail::check_options(spec, detail::strategy_for(spec));
    allocator = make_allocator(device, spec.to_string());
  });
  return allocator != nullptr ? allocator : make_allocator(device, detail::best_spec_for(device));
}

/// Not a pool that is to start with memory of its own, nor one whose end finishes a check or trace.
bool can_serve_next_user(Allocator& allocator) {
  const Spec spec(allocator.spec());
  return spec.name() == "pool" && !spec.text("initial") &&
         !AllocatorCore::of(allocator).debug.any();
}

/// Runs when the last user of the default pool lets go of it. `limit` is the one it started with.
void keep_for_next_user(std::shared_ptr<Allocator> pool, std::string wanted,
                        std::optional<std::size_t> limit) {
  AllocatorCore& core = AllocatorCore::of(*pool);
  if (!core.strategy.epoch().alive() || core.live.stats().live_bytes != 0) return;
  pool->set_out_of_memory_handler(nullptr);
  core.trim(std::min(kept_bytes, limit.value_or(kept_bytes)));
  pool->set_limit(limit);
  const auto creating = detail::lock_for_creation();
  const LockedRegistry registry;
  // Another thread may have made a new one meanwhile, and then nobody could trim this one.
  if (!registry->on(pool->device()).default_allocator.expired()) return;
  registry->on(pool->device()).idle_default_pool.swap(pool);
  registry->on(core.strategy.device()).idle_default_spec.swap(wanted);
}

/// Moves the idle pool into `pool`. Returns whether there is one that can serve a new user.
bool take_idle_pool(Device device, const std::string& wanted, std::shared_ptr<Allocator>& pool) {
  const auto was_wanted = [&] {
    const LockedRegistry registry;
    pool.swap(registry->on(device).idle_default_pool);
    return registry->on(device).idle_default_spec == wanted;
  };
  if (!was_wanted() || pool == nullptr) return false;
  AllocatorCore& core = AllocatorCore::of(*pool);
  if (!core.strategy.epoch().alive() || core.live.stats().live_bytes != 0) return false;
  detail::note_peaks(*pool);
  core.live.clear();
  core.strategy.builtin()->clear_own_counters();
  pool->reset_peaks();
  return true;
}

std::shared_ptr<Allocator> make_default(Device device, std::shared_ptr<Allocator>& idle) {
  const std::string wanted = detail::environment_spec();
  std::shared_ptr<Allocator> allocator =
      take_idle_pool(device, wanted, idle) ? idle : make_from_environment(device);
  if (!can_serve_next_user(*allocator)) return allocator;
  AllocatorCore::of(*allocator).kept_when_unused = kept_bytes;
  // Its users share a second reference count.
  return {allocator.get(), [allocator, wanted = std::string(wanted),
                            limit = allocator->limit()](Allocator* /*unused*/) mutable {
            detail::attempt("keep the default pool", [&] {
              keep_for_next_user(std::move(allocator), std::move(wanted), limit);
            });
          }};
}

}  // namespace

std::shared_ptr<Allocator> default_allocator(Device device) {
  const detail::Epoch epoch = detail::Epoch::current(device);
  const auto known = [&]() -> std::shared_ptr<Allocator> {
    const auto allocator = LockedRegistry()->on(device).default_allocator.lock();
    if (allocator == nullptr) return nullptr;
    return AllocatorCore::of(*allocator).strategy.epoch() == epoch ? allocator : nullptr;
  };
  if (auto allocator = known()) return allocator;
  // If the idle pool is of no use, it ends with a wait, which must not hold the lock.
  std::shared_ptr<Allocator> idle;
  const auto lock = detail::lock_for_creation();
  if (auto allocator = known()) return allocator;
  auto allocator = make_default(device, idle);
  LockedRegistry()->on(device).default_allocator = allocator;
  return allocator;
}

}  // namespace quarry
