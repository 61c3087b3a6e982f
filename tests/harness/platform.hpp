#pragma once

#include <driver_types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "harness/work.hpp"

// What differs between the two test programs: platform_real.cu and platform_simulated.cpp each
// define all of it. The functions that take no device act on the current one.
namespace quarry::test {

/// Whether this is the program with the simulated runtime.
[[nodiscard]] bool simulated();

/// While the result lives, the simulator does not fail the test for misuse of CUDA.
[[nodiscard]] std::shared_ptr<void> tolerate_violations();

/// Returns a function that, on the simulator, expects the process to hold just what it does now.
[[nodiscard]] std::function<void()> leak_check();

/// While the result lives, the simulator fails this thread's `k`-th call.
[[nodiscard]] std::shared_ptr<void> fail_call(std::size_t k, cudaError_t error);

/// While the result lives, all but about `bytes` of the device's free memory is taken.
[[nodiscard]] std::shared_ptr<void> crowd_device(std::size_t bytes);

enum class ContextKind : bool { green, separate };

/// While the result lives, the thread's current context is a new one on the same device: a green
/// one, or one from `cuCtxCreate`.
[[nodiscard]] std::shared_ptr<void> enter_new_context(ContextKind kind);

/// Leaves the sticky error of an illegal address. For a child process.
void crash_device();

namespace platform {

enum class Action : std::uint8_t { write, check };

cudaError_t launch(Action action, cudaStream_t stream, std::span<const Pattern> patterns,
                   std::chrono::microseconds delay);

/// Returns the idle device's count of mismatches, and clears it.
std::uint64_t take_mismatches();

/// Queues a kernel that runs until the returned gate is opened.
std::uint32_t launch_gated(cudaStream_t stream);
void open_gate(std::uint32_t gate);

}  // namespace platform
}  // namespace quarry::test
