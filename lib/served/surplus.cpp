#include "served/surplus.hpp"

#include <algorithm>
#include <bit>

#include "platform/capture.hpp"
#include "requests/allocator_core.hpp"
#include "requests/idle_allowance.hpp"
#include "served/idle_memory.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail::served {
namespace {

/// A bit for each GPU whose pool has grown for such blocks.
constinit std::atomic<std::uint64_t> gpus_in_use{0};

/// Keeps a GPU's context from ending.
struct Running {
  explicit Running(ServedGpu& gpu)
      : lock(gpu.ending, std::try_to_lock),
        epoch(lock ? Epoch::running(gpu.device()) : std::nullopt) {}

  std::shared_lock<std::shared_mutex> lock;
  std::optional<Epoch> epoch;  ///< Empty if the context has ended, or may be ending.
};

/// The highest value, if the driver does not tell.
cuuint64_t release_threshold(const ServedGpu& gpu, const Epoch& epoch) noexcept {
  cuuint64_t bytes = UINT64_MAX;
  const RelaxedCapture relaxed(epoch);
  driver.cuMemPoolGetAttribute(gpu.default_pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes);
  return bytes;
}

}  // namespace

void Surplus::note_allocation(std::size_t bytes) noexcept {
  const std::size_t live = live_bytes_ += bytes;
  raise_to(most_used_bytes, live);
  raise_to(most_reserved_bytes, live);
  raise_to(peak_since_wait_, live);
  if (reported_as_free_.load(std::memory_order_relaxed) != 0) reported_as_free_ = 0;
}

void Surplus::note_growth(std::size_t bytes, const StrategyCalls& pool,
                          const ServedGpu& gpu) noexcept {
  const std::scoped_lock lock(counting_);
  raise_to(most_reserved_bytes, recount(pool, bytes) + elsewhere_bytes_);
  gpus_in_use |= std::uint64_t{1} << gpu.device().ordinal();
}

void Surplus::note_wait() noexcept {
  for (std::uint64_t gpus = gpus_in_use; gpus != 0; gpus &= gpus - 1) {
    ServedGpu& gpu = ServedGpu::of(std::countr_zero(gpus));
    attempt("give freed memory back", [&] { gpu.surplus.after_wait(gpu); });
  }
}

void Surplus::after_wait(ServedGpu& gpu) {
  if (!has_changed_) return;
  const Running running(gpu);
  if (!running.epoch) return;
  has_changed_ = false;
  const std::size_t live = live_bytes_;
  raise_to(peak_in_period_, peak_since_wait_.exchange(live));
  const std::size_t kept = size_to_keep(live, gpu, *running.epoch);
  const std::size_t surplus = excess_of(grown_bytes_, kept);
  if (surplus == 0) return;
  watch_idle_memory(gpu);
  is_due_ = true;
  if (most_idle_bytes_ == 0) {
    const ContextGuard guard(*running.epoch);
    most_idle_bytes_ = idle_allowance(gpu.device());
  }
  // What is still busy may be finished at the next wait.
  if (surplus > most_idle_bytes_ && give_back(kept, most_idle_bytes_, gpu)) has_changed_ = true;
}

void Surplus::release(Idle which, ServedGpu& gpu, const Epoch& epoch) {
  const std::size_t earlier = which == Idle::for_a_period ? peak_in_period_.exchange(0) : 0;
  if (!is_due_.exchange(false)) return;
  const std::size_t current = peak_since_wait_;
  const std::size_t needed = std::max(earlier, current);
  const std::size_t kept = size_to_keep(needed, gpu, epoch);
  // The surplus may all lie in gaps, and the only idle chunks be those that a loop is using.
  const bool has_busy = grown_bytes_ > kept && give_back(kept, excess_of(needed, live_bytes_), gpu);
  if (has_busy || earlier > current) is_due_ = true;
}

void Surplus::trim_to(std::size_t kept_bytes, ServedGpu& gpu) { give_back(kept_bytes, 0, gpu); }

std::size_t Surplus::reserved_bytes(const ServedGpu& gpu) {
  const std::size_t beyond = idle_parts(gpu).beyond;
  return std::max(excess_of(grown_bytes_ + elsewhere_bytes_, beyond), live_bytes());
}

std::size_t Surplus::report_reserved(const ServedGpu& gpu) {
  has_reported_reserved_ = true;
  return std::max(excess_of(reserved_bytes(gpu), reported_as_free_), live_bytes());
}

std::size_t Surplus::report_free(std::size_t idle_bytes, const ServedGpu& gpu) {
  const std::size_t in_default_pool = idle_parts(gpu).in_default_pool;
  const bool is_reserved = has_reported_reserved_;
  reported_as_free_ = is_reserved ? 0 : in_default_pool;
  return is_reserved ? excess_of(idle_bytes, in_default_pool) : idle_bytes;
}

Surplus::IdleParts Surplus::idle_parts(const ServedGpu& gpu) {
  if (grown_bytes_ == 0) return {};
  const std::shared_ptr<const Binding> binding = gpu.binding();
  const StrategyCalls& strategy = AllocatorCore::of(*binding->allocator).strategy;
  const std::scoped_lock lock(counting_);
  if (recount(strategy) == 0) return {};
  const std::size_t held = grown_bytes_ + elsewhere_bytes_;
  const std::size_t idle = std::min(excess_of(held, live_bytes_), strategy.builtin()->idle_bytes());
  const std::size_t kept =
      std::max<std::size_t>(release_threshold(gpu, strategy.epoch()), peak_since_wait_);
  const std::size_t beyond = std::min(idle, excess_of(held, kept));
  return {.in_default_pool = idle - beyond, .beyond = beyond};
}

// The larger of `needed_bytes` and the release threshold, or all if the pool has little more.
std::size_t Surplus::size_to_keep(std::size_t needed_bytes, const ServedGpu& gpu,
                                  const Epoch& epoch) const {
  const std::size_t most = excess_of(grown_bytes_, driver_pool_step);
  const std::size_t needed = excess_of(needed_bytes, elsewhere_bytes_);
  if (needed >= most) return SIZE_MAX;
  const std::size_t kept = std::max<std::size_t>(needed, release_threshold(gpu, epoch));
  return kept < most ? kept : SIZE_MAX;
}

// Returns whether work still uses some of the free memory.
bool Surplus::give_back(std::size_t kept_bytes, std::size_t kept_idle_bytes, ServedGpu& gpu) {
  const std::shared_ptr<const Binding> binding = gpu.binding();
  AllocatorCore& core = AllocatorCore::of(*binding->allocator);
  const StrategyCalls& strategy = core.strategy;
  if (strategy.builtin() == nullptr) return false;
  const ContextGuard guard(strategy.epoch());
  const RelaxedCapture relaxed(strategy.epoch());
  const bool has_deferred = core.deferred_frees.collect_finished();
  const std::scoped_lock lock(counting_);
  const std::size_t held = recount(strategy);
  const auto [released, has_busy] =
      strategy.builtin()->trim_without_waiting(excess_of(held, kept_bytes), kept_idle_bytes);
  grown_bytes_ = held - released;
  return has_busy || has_deferred;
}

std::size_t Surplus::recount(const StrategyCalls& pool, std::size_t added) {
  const std::size_t most = pool.builtin() != nullptr ? pool.builtin()->general_bytes() : 0;
  return grown_bytes_ = std::min(grown_bytes_ + added, most);
}

}  // namespace quarry::detail::served
