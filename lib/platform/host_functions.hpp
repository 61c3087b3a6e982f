#pragma once

#include <functional>
#include <utility>

#include "platform/epoch.hpp"
#include "support/log.hpp"

// No CUDA call works inside `cudaLaunchHostFunc`, while the device's work goes on. So whatever ends
// there is ended by a thread of Quarry's, in the order in which it came.
namespace quarry::detail {

/// Queues `step` for that thread. The process waits for it before it exits.
void run_on_cleanup_thread(std::function<void()> step);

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

}  // namespace quarry::detail
