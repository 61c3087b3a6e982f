#include "served/idle_memory.hpp"

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <thread>

#include "platform/capture.hpp"
#include "platform/gpu_monitor.hpp"
#include "platform/stream_state.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "support/blocked_signals.hpp"
#include "support/lazy.hpp"

namespace quarry::detail::served {
namespace {

using Clock = std::chrono::steady_clock;

/// How often in a period the thread looks for other processes while the allowance is large. A new
/// process must be seen, and the memory be back, before it has made its context.
constexpr int looks_per_period = 5;

/// It stops looking, and the allowance is small again, after so many periods with no use for more.
constexpr int periods_of_looking = 40;

/// How long the thread is waited for. It may be in a call that waits for the program.
constexpr std::chrono::seconds patience{1};

struct Watch {
  std::timed_mutex awake;        ///< Its thread holds it except while it sleeps.
  std::timed_mutex working;      ///< It holds this too during CUDA calls, so no fork waits for it.
  std::optional<Stream> stream;  ///< For its frees. It is made early, since a full GPU refuses one.
  std::optional<GpuMonitor> monitor;  ///< Most programs never need it.

  std::atomic<bool> is_looking{false};
  std::condition_variable_any wake_up;  ///< Missing it costs one period with a small allowance.
};

Watch& watch_of(Device device) {
  static constinit std::array<Lazy<Watch>, max_gpus> watches;
  return watches.at(device.ordinal()).get();
}

/// It needs `working`.
void open_stream(Watch& watch, const Epoch& epoch) {
  if (!watch.stream || !StreamAccess::state(*watch.stream)->created_in(epoch))
    watch.stream = Stream::create(epoch.ordinal());
}

constinit std::atomic<bool> is_exiting{false};

/// Whether the user has chosen the large allowance or the small one. By default neither.
std::optional<bool> chosen_allowance() noexcept {
  const char* setting = std::getenv("QUARRY_KEEP_FREED");
  const std::string_view value = setting != nullptr ? setting : "";
  if (value == "0" || value == "1") return value == "1";
  if (!value.empty())
    log(Level::error, "QUARRY_KEEP_FREED must be 0 or 1, so \"", value, "\" is ignored");
  return std::nullopt;
}

// ThreadSanitizer does not see a lock that is taken by the steady clock.
std::unique_lock<std::timed_mutex> lock_within_patience(std::timed_mutex& mutex) {
  return {mutex, std::chrono::system_clock::now() + patience};
}

// Exit handlers run in reverse, so install it after those of the libraries that the threads call.
void stop_watching() {
  is_exiting = true;
  for (int ordinal = 0; ordinal < max_gpus && !forked; ++ordinal) {
    if (ServedGpu::of(ordinal).is_watched)
      std::ignore = lock_within_patience(watch_of(ordinal).awake);
  }
}

void set_allowance(ServedGpu& gpu, bool is_wanted) {
  Watch& watch = watch_of(gpu.device());
  watch.is_looking = is_wanted;
  if (is_wanted && !watch.monitor) {
    watch.monitor.emplace(gpu.device());
    std::atexit(stop_watching);
  }
  const bool is_large = is_wanted && watch.monitor->is_alone();
  const bool was_large = IdleAllowance::of(gpu.device().ordinal()).is_large.exchange(is_large);
  if (was_large == is_large) return;
  log(Level::info, gpu.device().to_string(),
      is_large ? " has no other process, so large freed blocks are kept"
               : " keeps large freed blocks no longer");
  if (!is_large) give_back(gpu, Idle::at_all);
}

void keep_watch(ServedGpu& gpu, Clock::duration period, bool sets_allowance) {
  Watch& watch = watch_of(gpu.device());
  IdleAllowance& allowance = IdleAllowance::of(gpu.device().ordinal());
  Clock::time_point period_end = Clock::now() + period;
  Clock::time_point wanted_until;
  for (std::unique_lock awake(watch.awake); !is_exiting;) {
    const Clock::time_point now = Clock::now();
    if (allowance.is_wanted.exchange(false)) wanted_until = now + (periods_of_looking * period);
    attempt("give idle memory back", [&] {
      if (sets_allowance) set_allowance(gpu, now < wanted_until);
      if (now < period_end) return;
      period_end = now + period;
      give_back(gpu, Idle::for_a_period);
    });
    const bool looks_often = sets_allowance && allowance.is_large;
    watch.wake_up.wait_for(awake, looks_often ? period / looks_per_period : period);
  }
}

}  // namespace

void give_back(ServedGpu& gpu, Idle which) {
  Watch& watch = watch_of(gpu.device());
  const std::scoped_lock working(watch.working);
  const std::optional<Epoch> epoch = is_exiting ? std::nullopt : Epoch::running(gpu.device());
  if (!epoch) return;
  const ContextGuard guard(*epoch);
  const RelaxedCapture relaxed(*epoch);
  gpu.surplus.release(which, gpu, *epoch);
  open_stream(watch, *epoch);
  for (const auto& allocator : all_allocators()) {
    StrategyCalls& strategy = AllocatorCore::of(*allocator).strategy;
    if (strategy.epoch() != *epoch) continue;
    // A free that has seen the large allowance may not have counted its block yet.
    if (which == Idle::for_a_period && strategy.driver_blocks().idle_bytes() == 0) continue;
    strategy.driver_blocks().release_without_waiting(which, *watch.stream);
  }
}

void start_watching(ServedGpu& gpu) noexcept {
  if (gpu.is_watched.exchange(true)) return;
  const std::chrono::milliseconds period(quarry_preload_link.idle_period_ms);
  const std::optional<bool> is_large = period.count() == 0 ? true : chosen_allowance();
  IdleAllowance::of(gpu.device().ordinal()).is_large = is_large.value_or(false);
  if (period.count() == 0) return;
  const BlockedSignals blocked;
  gpu.is_watched = attempt("watch idle memory", [&] {
    Watch& watch = watch_of(gpu.device());
    // The holder of that mutex may be waiting for this thread. `give_back` opens it too.
    if (const std::unique_lock working{watch.working, std::try_to_lock})
      open_stream(watch, Epoch::current(gpu.device()));
    watch.is_looking = is_large.has_value();  // So nothing wakes it in vain.
    std::thread(keep_watch, std::ref(gpu), period, !is_large.has_value()).detach();
    std::atexit(stop_watching);
  });
}

void ask_for_large_allowance(Device device) noexcept {
  IdleAllowance& allowance = IdleAllowance::of(device.ordinal());
  allowance.was_too_small = false;
  allowance.is_wanted = true;
  attempt("wake a thread", [&] {
    if (Watch& watch = watch_of(device); !watch.is_looking) watch.wake_up.notify_one();
  });
}

std::unique_lock<std::timed_mutex> pause_watching(Device device) {
  const auto ordinal = static_cast<unsigned>(device.ordinal());
  if (forked || ordinal >= max_gpus || !ServedGpu::of(device).is_watched) return {};
  return lock_within_patience(watch_of(device).working);
}

}  // namespace quarry::detail::served
