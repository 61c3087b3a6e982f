#include "simulator/call.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include <quarry/diagnostics.hpp>

#include "simulator/machine.hpp"

namespace quarry::sim {
namespace {

/// Like the real runtime, the simulated one shuts down in an exit handler that its first call
/// installs, and does not work in a process forked after that call.
void start_up() {
  std::atexit([] {
    const Lock lock;
    machine().process_error = CUDA_ERROR_DEINITIALIZED;
  });
  pthread_atfork([] { machine().mutex.lock(); }, [] { machine().mutex.unlock(); },
                 [] {
                   machine().process_error = CUDA_ERROR_NOT_INITIALIZED;
                   machine().mutex.unlock();
                 });
}

}  // namespace

Machine& machine() {
  static auto* const instance = new Machine;  // Never destroyed: exit handlers call CUDA.
  return *instance;
}

Thread& this_thread() {
  thread_local Thread thread;
  return thread;
}

Lock::Lock(std::string_view function) {
  Machine& m = machine();
  m.mutex.lock();
  m.function = function;
  if (this_thread().id == 0) this_thread().id = m.next_id();
}

Lock::~Lock() {
  const auto due = std::exchange(machine().callbacks, {});
  machine().mutex.unlock();
  for (const auto& callback : due) {
    const bool was_in_callback = std::exchange(this_thread().in_callback, true);
    callback();
    this_thread().in_callback = was_in_callback;
  }
}

void report(const std::string& violation) {
  const Machine& m = machine();
  const std::string message = std::string(m.function) + ": " + violation;
  if (m.expected_violations != nullptr) {
    m.expected_violations->push_back(message);
  } else if (m.fail_test != nullptr) {
    m.fail_test(message);
  } else {
    std::fprintf(stderr, "simulated CUDA: %s\n", message.c_str());
    std::_Exit(EXIT_FAILURE);
  }
}

void reject(CUresult status, const std::string& violation) {
  report(violation);
  fail(status);
}

void note_host_wait() {
  if (detail::holds_a_lock()) report("a wait for the GPU under one of Quarry's locks");
}

void begin_call(std::string_view function, Injection injection) {
  Machine& m = machine();
  if (!std::exchange(m.started, true)) start_up();
  ++m.calls[function];
  if (m.process_error != CUDA_SUCCESS) fail(m.process_error);

  const Thread& thread = this_thread();
  // The one call that shows whether a thread is in a callback.
  if (thread.in_callback && function == "cuCtxGetId") fail(CUDA_ERROR_NOT_PERMITTED);
  if (thread.in_callback) reject(CUDA_ERROR_NOT_PERMITTED, "called from a CUDA callback");
  if (injection == Injection::allowed && thread.failing_call != nullptr) {
    const cudaError_t error = thread.failing_call->intercept(function);
    if (error != cudaSuccess) fail(static_cast<CUresult>(error));
  }
}

}  // namespace quarry::sim
