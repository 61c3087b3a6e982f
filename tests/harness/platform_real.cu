#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>

#include <quarry/detail/elementwise.hpp>

#include "harness/platform.hpp"
#include "simulator/raw_driver.hpp"

namespace quarry::test {
namespace {

constexpr unsigned block_threads = 256;
constexpr std::uint32_t gate_count = 64;
constexpr std::chrono::nanoseconds gate_time_out = std::chrono::seconds(1);

__device__ unsigned long long mismatch_count = 0;

struct Job {
  platform::Action action = platform::Action::write;
  std::int64_t delay_ns = 0;
  const volatile std::uint32_t* gate = nullptr;  // Ends the delay by reaching `gate_value`.
  std::uint32_t gate_value = 0;
  Pattern patterns[max_patterns];
};

__device__ std::int64_t nanoseconds_now() {
  std::int64_t time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

template <class T>
__device__ void apply(platform::Action action, T& element, T value) {
  if (action == platform::Action::write) {
    element = value;
  } else if (element != value) {
    atomicAdd(&mismatch_count, 1ULL);
  }
}

// One kernel does every job, because loading a second could wait for the first to finish.
__global__ void run(const QUARRY_GRID_CONSTANT Job job) {
  if (job.delay_ns != 0) {
    if (threadIdx.x == 0) {
      const std::int64_t end = nanoseconds_now() + job.delay_ns;
      while (nanoseconds_now() < end && (job.gate == nullptr || *job.gate < job.gate_value)) {
#if __CUDA_ARCH__ >= 700
        __nanosleep(1000);
#endif
      }
    }
    __syncthreads();
  }

  const Pattern& pattern = job.patterns[blockIdx.y];
  const std::size_t first = (std::size_t{blockIdx.x} * blockDim.x) + threadIdx.x;
  const std::size_t stride = std::size_t{gridDim.x} * blockDim.x;
  const bool aligned = reinterpret_cast<std::uintptr_t>(pattern.pointer) % 4 == 0;
  const std::size_t words = aligned ? pattern.bytes / 4 : 0;
  for (std::size_t i = first; i < words; i += stride) {
    apply(job.action, static_cast<std::uint32_t*>(pattern.pointer)[i], pattern.value);
  }
  for (std::size_t i = (words * 4) + first; i < pattern.bytes; i += stride) {
    apply(job.action, static_cast<std::uint8_t*>(pattern.pointer)[i],
          static_cast<std::uint8_t>(pattern.value >> (i % 4 * 8)));
  }
}

cudaError_t start(Job job, dim3 grid, cudaStream_t stream) {
  void* argument = &job;
  return cudaLaunchKernel(run, grid, block_threads, &argument, 0, stream);
}

/// Flags in host memory that kernels can poll. Freeing them would wait for the device, so they
/// stay.
volatile std::uint32_t& flag_of(std::uint32_t gate) {
  static std::uint32_t* const flags = [] {
    std::uint32_t* memory = nullptr;
    ok(cudaHostAlloc(&memory, gate_count * sizeof(*memory),
                     cudaHostAllocMapped | cudaHostAllocPortable));
    std::fill_n(memory, gate_count, 0);
    return memory;
  }();
  return flags[gate % gate_count];
}

}  // namespace

bool simulated() { return false; }

std::shared_ptr<void> tolerate_violations() { return nullptr; }

std::function<void()> leak_check() {
  return [] {};
}

std::shared_ptr<void> fail_call(std::size_t /*k*/, cudaError_t /*error*/) { return nullptr; }

std::shared_ptr<void> crowd_device(std::size_t bytes) {
  std::size_t free = 0;
  std::size_t total = 0;
  ok(cudaMemGetInfo(&free, &total));
  return raw_memory(free - std::min(free, bytes));
}

std::shared_ptr<void> enter_new_context(ContextKind kind) {
  const int device = current_device();
  CUcontext previous = nullptr;
  CUcontext context = nullptr;
  CUgreenCtx green = nullptr;
  ok(QUARRY_RAW(cuCtxGetCurrent, 4000)(&previous));
  if (kind == ContextKind::green) {
    CUdevResource resource{};
    CUdevResourceDesc description = nullptr;
    ok(QUARRY_RAW(cuDeviceGetDevResource, 12040)(device, &resource, CU_DEV_RESOURCE_TYPE_SM));
    ok(QUARRY_RAW(cuDevResourceGenerateDesc, 12040)(&description, &resource, 1));
    ok(QUARRY_RAW(cuGreenCtxCreate, 12040)(&green, description, device,
                                           CU_GREEN_CTX_DEFAULT_STREAM));
    ok(QUARRY_RAW(cuCtxFromGreenCtx, 12040)(&context, green));
  } else {
    ok(QUARRY_RAW(cuCtxCreate, 3020)(&context, 0, device));
  }
  ok(QUARRY_RAW(cuCtxSetCurrent, 4000)(context));
  return {nullptr, [previous, context, green](void*) {
            cudaDeviceSynchronize();
            QUARRY_RAW(cuCtxSetCurrent, 4000)(previous);
            green != nullptr ? QUARRY_RAW(cuGreenCtxDestroy, 12040)(green)
                             : QUARRY_RAW(cuCtxDestroy, 4000)(context);
          }};
}

void crash_device() {
  Job job;
  job.patterns[0].bytes = 4;
  ok(start(job, 1, cudaStreamLegacy));
  cudaDeviceSynchronize();
}

namespace platform {

cudaError_t launch(Action action, cudaStream_t stream, std::span<const Pattern> patterns,
                   std::chrono::microseconds delay) {
  Job job;
  job.action = action;
  job.delay_ns = std::chrono::nanoseconds(delay).count();
  std::size_t largest = 0;
  for (std::size_t i = 0; i < patterns.size(); ++i) {
    job.patterns[i] = patterns[i];
    largest = std::max(largest, patterns[i].bytes);
  }
  // Few enough blocks that other streams' kernels run beside a slow one.
  const auto rows = static_cast<unsigned>(patterns.size());
  const auto columns = static_cast<unsigned>(std::clamp<std::size_t>(largest >> 12, 1, 192 / rows));
  return start(job, {columns, rows}, stream);
}

std::uint64_t take_mismatches() {
  unsigned long long count = 0;
  ok(cudaMemcpyFromSymbol(&count, mismatch_count, sizeof(count)));
  if (count != 0) {
    const unsigned long long zero = 0;
    ok(cudaMemcpyToSymbol(mismatch_count, &zero, sizeof(zero)));
    ok(cudaDeviceSynchronize());
  }
  return count;
}

std::uint32_t launch_gated(cudaStream_t stream) {
  static std::atomic<std::uint32_t> last_gate = 0;
  Job job;
  job.delay_ns = gate_time_out.count();
  job.gate_value = ++last_gate;
  job.gate = &flag_of(job.gate_value);
  ok(start(job, 1, stream));
  return job.gate_value;
}

void open_gate(std::uint32_t gate) { flag_of(gate) = gate; }

}  // namespace platform
}  // namespace quarry::test
