// Synchronising a context ruins every graph capture on its device, even in relaxed mode. Freeing
// device or pinned memory waits for the same work and does not. But CUDA says only that a free
// "may" wait, so that is relied on only once it has been seen to. It takes six times as long and
// holds up other threads' launches, so the context is synchronised where Quarry sees no capture.

#include <array>
#include <atomic>
#include <cassert>
#include <chrono>
#include <cstdint>
#include <thread>

#include <quarry/error.hpp>

#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "platform/host_functions.hpp"
#include "support/arithmetic.hpp"
#include "support/mutex.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

constexpr const char* action = "waiting for the device";

enum class FreeWaits : std::uint8_t { unknown, yes, no };
std::atomic<FreeWaits> free_waits{FreeWaits::unknown};

/// A GPU's waits are numbered from 1, in the order in which they begin.
struct DeviceWaits {
  std::atomic<std::uint64_t> last_begun{0};
  std::atomic<std::uint64_t> highest_finished{0};
};
std::array<DeviceWaits, max_gpus> device_waits;

/// Allocates a byte, calls `before_free`, and frees it. False if there is no memory for that.
template <class Call>
bool free_a_byte(const Call& before_free) {
  CUdeviceptr on_device = 0;
  void* on_host = nullptr;
  const bool is_on_device = driver.cuMemAlloc(&on_device, 1) == CUDA_SUCCESS;
  if (!is_on_device && driver.cuMemHostAlloc(&on_host, 1, 0) != CUDA_SUCCESS) return false;
  before_free();
  check(is_on_device ? driver.cuMemFree(on_device) : driver.cuMemFreeHost(on_host), action);
  return true;
}

/// Frees a byte while an unrelated stream has slow work, and looks whether that has then finished.
FreeWaits observe_a_free() {
  static std::atomic<unsigned> started{0};
  static std::atomic<unsigned> finished{0};
  const auto slow_work = [](void* /*data*/) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    ++finished;
  };
  CUstream stream = nullptr;
  if (driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS) {
    return FreeWaits::unknown;
  }
  const AtScopeEnd destroy([&] { driver.cuStreamDestroy(stream); });
  unsigned awaited = 0;
  free_a_byte([&] {
    if (driver.cuLaunchHostFunc(stream, slow_work, nullptr) == CUDA_SUCCESS) awaited = ++started;
  });
  if (awaited == 0) return FreeWaits::unknown;
  return finished >= awaited ? FreeWaits::yes : FreeWaits::no;
}

/// Waits for the work of the current context, which is that of `epoch` or, after a reset, its next.
void finish_work(const Epoch& epoch) {
  if (const WithoutCaptures is_safe; is_safe) return check(driver.cuCtxSynchronize(), action);
  const RelaxedCapture relaxed(epoch);
  if (free_waits == FreeWaits::unknown) free_waits = observe_a_free();
  if (free_waits != FreeWaits::yes || !free_a_byte([] {})) check(driver.cuCtxSynchronize(), action);
}

}  // namespace

void wait_for_device(const Epoch& epoch) {
  if (epoch.is_host()) return;
  assert(!ForkGate::is_entered() && "a host function or a fork may need the lock that is held");
  DeviceWaits& waits = device_waits[epoch.ordinal()];
  const std::uint64_t number = ++waits.last_begun;
  if (epoch.is_current()) {
    finish_work(epoch);
  } else if (forked || !epoch.has_ended() || Epoch::running(epoch.ordinal())) {
    const ContextGuard guard(epoch);
    finish_work(epoch);
  }  // Otherwise a reset has ended all work, and nothing has used the GPU since.
  raise_to(waits.highest_finished, number);
}

PendingWork::PendingWork(const Epoch& epoch, std::shared_ptr<const Fence> fence) noexcept
    : epoch_(epoch),
      fence_(std::move(fence)),
      device_wait_(epoch.is_host() ? 0 : device_waits[epoch.ordinal()].last_begun + 1) {}

// A reset destroys the fence's event.
bool PendingWork::is_finished() const {
  return device_wait_ <= device_waits[epoch_.ordinal()].highest_finished ||
         (fence_ != nullptr && epoch_.alive() && fence_->passed());
}

void PendingWork::wait() const {
  if (is_finished()) return;
  assert(!ForkGate::is_entered() && "a host function or a fork may need the lock that is held");
  if (fence_ == nullptr || !epoch_.alive()) return wait_for_device(epoch_);
  fence_->wait();
}

// CUDA keeps the page that the byte is in, and takes the bytes of later waits from it.
std::shared_ptr<void> speed_up_device_waits(const Epoch& epoch) {
  if (epoch.is_host()) return nullptr;
  const ContextGuard guard(epoch);
  const RelaxedCapture relaxed(epoch);
  CUdeviceptr byte = 0;
  if (!had_memory(driver.cuMemAlloc(&byte, 1), action)) return nullptr;
  return {reinterpret_cast<void*>(byte), [epoch](void* kept) {
            outside_host_function(epoch, [epoch, kept] {
              if (!epoch.alive()) return;
              const ContextGuard current(epoch);
              const RelaxedCapture unseen(epoch);
              check_quietly(driver.cuMemFree(address_of(kept)), "free device memory");
            });
          }};
}

}  // namespace quarry::detail
