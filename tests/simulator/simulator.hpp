#pragma once

#include <driver_types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

struct CUctx_st;

/// Controls the simulated CUDA runtime, which stands in for libcudart in `quarry-tests-simulated`.
///
/// Queued work stays pending until something waits for it. Device pointers cannot be dereferenced,
/// but copies and memsets move their bytes. A *violation* fails the running test: a race between
/// streams, a free or unmap under pending work, an access to unmapped memory, the use of a dead
/// handle, a call that invalidates a capture, or a wait for the GPU under one of Quarry's locks. To
/// see who made one, break on `quarry::sim::report`.
///
/// Quarry remembers what it learns about a device, so the set of devices is fixed and its state
/// carries over. Between tests, pending work finishes, call counts return to zero, and memory caps
/// are lifted. What cannot be undone belongs in a child process (harness/child.hpp).
namespace quarry::sim {

/// Devices 0 and 1 can do everything, and are each other's only peers.
inline constexpr int device_count = 4;
inline constexpr int device_without_virtual_memory = 2;
inline constexpr int device_with_malloc_only = 3;

/// The size of each device's memory.
inline constexpr std::size_t device_bytes = std::size_t{32} << 30;

/// Has another process take all but `bytes` of the device's free memory, until the test ends.
void leave_free(int device, std::size_t bytes);

/// Has `bytes` of the device's free memory count as used, as managed memory does that the device
/// would evict. For a child process.
void set_evictable(int device, std::size_t bytes);

/// Makes the machine one without a driver. For a child process, before its first CUDA call.
void remove_driver();

/// Makes the driver one that lacks `function`. For a child process, before its first CUDA call.
void remove_driver_function(std::string_view function);

/// Makes `cudaFree` and `cudaFreeHost` wait for no work, as CUDA allows. For a child process.
void let_frees_return_early();

/// Makes the process one under `quarry run`: the runtime's calls go to the driver through Quarry's
/// hooks. For a child process, before its first CUDA call. `QUARRY_SIMULATE_PRELOAD` does the same.
void preload();

/// Runs `before` and `after` around this thread's next call of `function`, as if another thread had
/// come in between.
void around_next_call(std::string_view function, std::function<void()> before,
                      std::function<void()> after);

/// Whether the virtual memory at `pointer` was made fit for GPUDirect RDMA.
[[nodiscard]] bool is_fit_for_rdma(const void* pointer);

/// Whether it was made so that another process can map it.
[[nodiscard]] bool is_exportable(const void* pointer);

/// Whether it lies in one chunk with the `bytes` from there on.
[[nodiscard]] bool is_one_chunk(const void* pointer, std::size_t bytes);

/// Makes the machine WSL2 with a driver before 615. It has /dev/dxg, and fails `cuMemSetAccess` on
/// the chunks that were made fit for RDMA. For a child process.
void become_wsl2();

/// A new context on the current device, green or else as from `cuCtxCreate`. It is never destroyed.
[[nodiscard]] CUctx_st* create_context(bool is_green);

/// Fails the device's calls with `error` until `cudaDeviceReset`. For a child process.
void set_sticky_error(int device, cudaError_t error = cudaErrorIllegalAddress);

/// Queues a kernel that touches no memory.
cudaError_t launch(cudaStream_t stream, std::chrono::nanoseconds duration = {});

/// Queues a kernel that fills a range with copies of `pattern`.
cudaError_t launch_write(cudaStream_t stream, void* pointer, std::size_t bytes,
                         std::uint32_t pattern);

/// Queues a kernel that tells `on_result` whether a range holds copies of `pattern`.
cudaError_t launch_check(cudaStream_t stream, const void* pointer, std::size_t bytes,
                         std::uint32_t pattern, std::function<void(bool intact)> on_result);

/// Lets all pending work finish, as if time had passed. It is not a CUDA call.
void finish_work();

/// If set, `cudaFree` calls it first, as if a library had put its own in front. For a child
/// process.
inline std::function<void(void*)> free_interposer;

/// How often a function, such as "cuEventRecord", has been called in this test.
[[nodiscard]] std::size_t calls(std::string_view function);

/// How many calls of any function this test has made.
[[nodiscard]] std::size_t calls();

/// What the process holds, on all devices together.
struct Usage {
  std::size_t bytes = 0;           ///< Physical memory.
  std::size_t allocations = 0;     ///< From `cudaMalloc` and from memory pools.
  std::size_t address_ranges = 0;  ///< From `cuMemAddressReserve`.
  std::size_t chunks = 0;          ///< From `cuMemCreate`.
  std::size_t mappings = 0;        ///< From `cuMemMap`.
  std::size_t memory_pools = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t graphs = 0;  ///< Executable ones too.
  std::size_t user_objects = 0;

  friend bool operator==(const Usage&, const Usage&) = default;
  friend std::ostream& operator<<(std::ostream& out, const Usage& usage);
};

[[nodiscard]] Usage usage();

/// The physical memory that the process holds on one device.
[[nodiscard]] std::size_t bytes_in_use(int device);

/// Makes one of this thread's coming calls fail, with no other effect. Calls that give something
/// back, or that only touch the thread's own state, are not counted, because no caller could
/// recover from their failure.
class FailingCall {
 public:
  /// Fails the `k`-th call from now, counting from 1; of `function` alone, if one is named.
  explicit FailingCall(std::size_t k, cudaError_t error = cudaErrorMemoryAllocation,
                       std::string_view function = {});
  ~FailingCall();

  FailingCall(const FailingCall&) = delete;
  FailingCall& operator=(const FailingCall&) = delete;

  /// The function that failed; empty while none has.
  [[nodiscard]] std::string_view failed() const { return failed_; }

  /// Counts a call, and returns the error it is to fail with, or success.
  cudaError_t intercept(std::string_view function);

 private:
  std::size_t remaining_;
  cudaError_t error_;
  std::string_view function_;
  std::string_view failed_;
};

/// Collects the violations made during its life, which then do not fail the test.
class ExpectedViolations {
 public:
  ExpectedViolations();
  ~ExpectedViolations();

  ExpectedViolations(const ExpectedViolations&) = delete;
  ExpectedViolations& operator=(const ExpectedViolations&) = delete;

  /// A message for each violation so far.
  [[nodiscard]] std::vector<std::string> seen() const;

 private:
  std::vector<std::string> seen_;
};

}  // namespace quarry::sim
