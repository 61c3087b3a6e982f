#include "served/surplus.hpp"

#include <algorithm>
#include <bit>

#include "platform/capture.hpp"
#include "requests/allocator_core.hpp"
#include "served/idle_memory.hpp"

namespace quarry::detail::served {
namespace {

constexpr std::size_t drivers_step = 32 * mib;  ///< By which the driver's pool grows and shrinks.

/// A bit for each GPU whose pool has grown for such blocks.
constinit std::atomic<std::uint64_t> gpus_in_use{0};

void raise_to(std::atomic<std::size_t>& peak, std::size_t value) noexcept {
  for (std::size_t known = peak; known < value && !peak.compare_exchange_weak(known, value);) {
  }
}

constexpr std::size_t excess_of(std::size_t bytes, std::size_t over) noexcept {
  return bytes - std::min(bytes, over);
}

/// Keeps the GPU's context from ending. It owns no lock if that has ended, or may be ending.
std::shared_lock<std::shared_mutex> keep_running(ServedGpu& gpu) {
  std::shared_lock lock(gpu.ending, std::try_to_lock);
  if (lock && !Epoch::running(gpu.device())) lock.unlock();
  return lock;
}

/// The highest value, if the driver does not tell.
cuuint64_t release_threshold(const ServedGpu& gpu) noexcept {
  cuuint64_t bytes = UINT64_MAX;
  if (const std::optional<Epoch> epoch = Epoch::running(gpu.device())) {
    const RelaxedCapture relaxed(*epoch);
    driver.cuMemPoolGetAttribute(gpu.default_pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes);
  }
  return bytes;
}

}  // namespace

void Surplus::note_allocation(std::size_t bytes, std::size_t grown_bytes,
                              const ServedGpu& gpu) noexcept {
  note_request(gpu.device());
  const std::size_t live = live_bytes_ += bytes;
  raise_to(peak_bytes, live);
  raise_to(peak_since_wait_, live);
  raise_to(peak_since_fence_, live);
  if (grown_bytes == 0) return;
  grown_bytes_ += grown_bytes;
  has_grown_ = true;
  gpus_in_use |= std::uint64_t{1} << gpu.device().ordinal();
}

template <void (Surplus::*Step)(ServedGpu&)>
void Surplus::on_each_gpu() noexcept {
  for (std::uint64_t gpus = gpus_in_use; gpus != 0; gpus &= gpus - 1) {
    ServedGpu& gpu = ServedGpu::of(std::countr_zero(gpus));
    attempt("give freed memory back", [&] { (gpu.surplus.*Step)(gpu); });
  }
}

void Surplus::note_wait() noexcept { on_each_gpu<&Surplus::after_wait>(); }

void Surplus::note_event() noexcept { on_each_gpu<&Surplus::before_event>(); }

void Surplus::before_event(ServedGpu& gpu) {
  const std::size_t live = live_bytes_;
  if (peak_since_fence_ <= live + drivers_step) return;
  const auto running = keep_running(gpu);
  if (!running) return;
  // A stream that is being captured gets no fence, so the next event must try again.
  if (Sight::sees_no_capture() || !Sight::is_complete()) peak_since_fence_ = live;
  // With nothing to give back, it only puts the streams' free memory behind fences.
  if (bytes_beyond(live, gpu) != 0) give_back(0, 0, gpu);
}

void Surplus::after_wait(ServedGpu& gpu) {
  if (!has_changed_) return;
  const auto running = keep_running(gpu);
  if (!running) return;
  has_changed_ = false;
  const std::size_t live = live_bytes_;
  const std::size_t peak = peak_since_wait_.exchange(live);
  raise_to(peak_in_period_, peak);
  const std::size_t surplus = bytes_beyond(live, gpu);
  if (surplus == 0) return;
  watch_idle_memory(gpu);
  is_due_ = true;
  const bool has_grown = has_grown_.exchange(false);
  if (!IdleAllowance::of(gpu.device().ordinal()).covers(surplus)) {
    // What is still busy may be finished at the next wait.
    if (give_back(surplus, IdleAllowance::small_bytes, gpu)) has_changed_ = true;
  } else if (has_grown || peak > live + drivers_step) {
    if (most_idle_bytes_ == 0)
      most_idle_bytes_ = gpu.device().memory().total_bytes / IdleAllowance::device_parts;
    // What stays is at least taken from the streams, whose later work would hold it up.
    const bool is_too_much = surplus > most_idle_bytes_ && &gpu == current_gpu();
    give_back(is_too_much ? surplus : 0, most_idle_bytes_, gpu);
  }
}

void Surplus::release(Idle which, ServedGpu& gpu) {
  const std::size_t earlier = which == Idle::for_a_period ? peak_in_period_.exchange(0) : 0;
  if (!is_due_.exchange(false)) return;
  const std::size_t current = peak_since_wait_;
  const std::size_t needed = std::max(earlier, current);
  const std::size_t surplus = bytes_beyond(needed, gpu);
  // The surplus may all lie in gaps, and the only idle chunks be those that a loop is using.
  const bool has_busy = surplus != 0 && give_back(surplus, excess_of(needed, live_bytes_), gpu);
  if (has_busy || earlier > current) is_due_ = true;
}

void Surplus::trim_to(std::size_t kept_bytes, ServedGpu& gpu) {
  give_back(excess_of(grown_bytes_, kept_bytes), 0, gpu);
}

// What the pool has beyond `needed_bytes` and its release threshold, or 0 if that is little.
std::size_t Surplus::bytes_beyond(std::size_t needed_bytes, const ServedGpu& gpu) const {
  const std::size_t held = grown_bytes_;
  const std::size_t needed = excess_of(needed_bytes, elsewhere_bytes_);
  if (held <= needed + drivers_step) return 0;
  const cuuint64_t threshold = release_threshold(gpu);
  if (held - drivers_step <= threshold) return 0;
  return held - std::max<std::size_t>(needed, threshold);
}

// Returns whether work still uses some of the free memory.
bool Surplus::give_back(std::size_t most_bytes, std::size_t kept_idle_bytes, ServedGpu& gpu) {
  const std::shared_ptr<const Binding> binding = gpu.binding();
  const StrategyCalls& strategy = AllocatorCore::of(*binding->allocator).strategy;
  if (strategy.builtin() == nullptr) return false;
  const ContextGuard guard(strategy.epoch());
  const RelaxedCapture relaxed(strategy.epoch());
  std::size_t before = grown_bytes_;
  const auto [released, left, has_busy] =
      strategy.builtin()->trim_without_waiting(most_bytes, kept_idle_bytes);
  // A trim may have taken some too. If another thread comes in between, the next call corrects it.
  grown_bytes_.compare_exchange_strong(before, std::min(excess_of(before, released), left));
  return has_busy;
}

}  // namespace quarry::detail::served
