#pragma once

#include <functional>
#include <memory>
#include <utility>

#include <quarry/detail/export.hpp>

#include "platform/epoch.hpp"
#include "support/log.hpp"

// No CUDA call works inside `cudaLaunchHostFunc`, while the device's work goes on. So whatever ends
// there is ended by a thread of Quarry's, in the order in which it came.
namespace quarry::detail {

/// Queues `step` for that thread. The process waits for it before it exits.
void run_on_cleanup_thread(std::function<void()> step);

/// Waits until that thread has nothing left to do.
QUARRY_API void finish_cleanup() noexcept;

/// Runs `step` now or, inside a host function, soon afterwards.
template <class Step>
void outside_host_function(const Epoch& epoch, Step step) noexcept {
  if (!epoch.is_in_host_function()) return step();
  try {
    run_on_cleanup_thread(std::move(step));
  } catch (const std::exception& error) {
    log(Level::error, "could not end an object that a host function dropped: ", error.what());
  }
}

/// Like `std::make_shared`, for an object whose destructor calls CUDA.
template <class T, class... Arguments>
[[nodiscard]] std::shared_ptr<T> make_shared_on(Device device, Arguments&&... arguments) {
  const auto destroy = [epoch = Epoch::current(device)](T* object) {
    outside_host_function(epoch, [object] { delete object; });
  };
  return {new T(std::forward<Arguments>(arguments)...), destroy};
}

}  // namespace quarry::detail
