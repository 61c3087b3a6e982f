#include "served/idle_memory.hpp"

#include <array>
#include <chrono>
#include <cstdlib>
#include <optional>
#include <thread>

#include "platform/capture.hpp"
#include "platform/stream_state.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "support/blocked_signals.hpp"
#include "support/lazy.hpp"

namespace quarry::detail::served {
namespace {

/// How long the thread is waited for. It may be in a call that waits for the program.
constexpr std::chrono::seconds patience{1};

struct Watch {
  std::timed_mutex working;      ///< Not a `Mutex`: a fork must not wait for its CUDA calls.
  std::optional<Stream> stream;  ///< For its frees. It is made early, since a full GPU refuses one.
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

// Exit handlers run in reverse, so install it after those of the libraries that the threads call.
void stop_watching() {
  is_exiting = true;
  for (int ordinal = 0; ordinal < max_gpus; ++ordinal) std::ignore = pause_watching(ordinal);
}

void keep_watch(ServedGpu& gpu, std::chrono::milliseconds period) {
  while (!is_exiting) {
    std::this_thread::sleep_for(period);
    attempt("give idle memory back", [&] { give_back(gpu, Idle::for_a_period); });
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
    if (strategy.epoch() != *epoch || strategy.driver_blocks().withheld_bytes() == 0) continue;
    strategy.driver_blocks().release_without_waiting(which, *watch.stream);
  }
}

void start_watching(ServedGpu& gpu) noexcept {
  if (gpu.is_watched.exchange(true)) return;
  const std::chrono::milliseconds period(quarry_preload_link.idle_period_ms);
  if (period.count() == 0) return;
  const BlockedSignals blocked;
  gpu.is_watched = attempt("watch idle memory", [&] {
    Watch& watch = watch_of(gpu.device());
    // The holder of that mutex may be waiting for this thread. `give_back` opens it too.
    if (const std::unique_lock working{watch.working, std::try_to_lock})
      open_stream(watch, Epoch::current(gpu.device()));
    std::thread(keep_watch, std::ref(gpu), period).detach();
    std::atexit(stop_watching);
  });
}

std::unique_lock<std::timed_mutex> pause_watching(Device device) {
  const auto ordinal = static_cast<unsigned>(device.ordinal());
  if (forked || ordinal >= max_gpus || !ServedGpu::of(device).is_watched) return {};
  // ThreadSanitizer does not see a lock that is taken by the steady clock.
  return {watch_of(device).working, std::chrono::system_clock::now() + patience};
}

}  // namespace quarry::detail::served
