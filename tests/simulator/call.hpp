#pragma once

#include <cuda.h>
#include <driver_types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "harness/host_heap.hpp"

namespace quarry::sim {

class FailingCall;
struct Gpu;
struct OtherContext;

/// See `around_next_call`.
struct Interruption {
  std::string_view function;
  std::function<void()> before;
  std::function<void()> after;
};

/// What CUDA keeps for each thread. It has no destructor, so other thread-locals' destructors can
/// use it.
struct Thread {
  std::uint64_t id = 0;
  Gpu* context = nullptr;
  OtherContext* other_context = nullptr;  ///< Set if that device's current one is not its primary.
  cudaError_t last_error = cudaSuccess;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  FailingCall* failing_call = nullptr;
  bool in_callback = false;
  Interruption* interruption = nullptr;
};

Thread& this_thread();

/// Locks the whole machine. Callbacks that are queued meanwhile run when it unlocks.
class Lock {
 public:
  explicit Lock(std::string_view function = "the simulator");
  ~Lock();

  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

 private:
  test::HostHeapExemption exemption_;
};

/// Carries an error from the model out to the call's result.
struct Failure {
  CUresult status;
};

/// Ends the call with an error that a correct program may meet.
[[noreturn]] inline void fail(CUresult status) { throw Failure{status}; }

/// Records a violation by the current call.
void report(const std::string& violation);

/// Ends the call with an error that only a faulty program meets, and records the violation.
[[noreturn]] void reject(CUresult status, const std::string& violation);

/// Notes that the current call blocks the host until work on a GPU has finished. That is a
/// violation under one of Quarry's locks, even if the work is done: a host function may need the
/// lock.
void note_host_wait();

/// Whether `FailingCall` may pick a call.
enum class Injection : std::uint8_t { allowed, never };

/// Counts a call, and fails it if the process cannot use CUDA or a test asked for that.
void begin_call(std::string_view function, Injection injection);

/// Runs `body`, which returns a status or nothing, as one CUDA call.
template <class Body>
CUresult call(std::string_view function, Injection injection, Body body) {
  if (Interruption*& next = this_thread().interruption;
      next != nullptr && next->function == function) {
    const test::HostHeapExemption exemption;
    const std::unique_ptr<Interruption> interruption(std::exchange(next, nullptr));
    interruption->before();
    const CUresult status = call(function, injection, body);
    interruption->after();
    return status;
  }
  const Lock lock(function);
  try {
    begin_call(function, injection);
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return CUDA_SUCCESS;
    } else {
      return body();
    }
  } catch (const Failure& failure) {
    return failure.status;
  }
}

}  // namespace quarry::sim
