#pragma once

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <quarry/context.hpp>

#include "harness/child.hpp"
#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "simulator/raw_driver.hpp"
#include "simulator/simulator.hpp"

// A program's own CUDA calls, on the simulator and through Quarry's hooks.
namespace quarry::test {

enum class KeepFreed : bool { off, on };

/// Runs `body` in a new process that is as under `quarry run -a SPEC`, with or without
/// `--keep-freed`.
inline void under_quarry_run(KeepFreed keep, const std::function<void()>& body,
                             const char* spec = "",
                             const ::testing::Matcher<const std::string&>& output = std::string()) {
  SCOPED_TRACE(keep == KeepFreed::on ? "with --keep-freed" : "without --keep-freed");
  in_child(
      [&] {
        setenv("QUARRY_ALLOCATOR", spec, 1);
        keep == KeepFreed::on ? setenv("QUARRY_KEEP_FREED", "1", 1) : unsetenv("QUARRY_KEEP_FREED");
        sim::preload();
        body();
      },
      output);
}

/// Runs it both ways.
inline void under_quarry_run(const std::function<void()>& body, const char* spec = "",
                             const ::testing::Matcher<const std::string&>& output = std::string()) {
  for (const KeepFreed keep : {KeepFreed::off, KeepFreed::on})
    under_quarry_run(keep, body, spec, output);
}

inline char* cuda_malloc(std::size_t bytes) {
  void* block = nullptr;
  ok(cudaMalloc(&block, bytes));
  return static_cast<char*>(block);
}

inline char* cuda_malloc_async(std::size_t bytes, cudaStream_t stream) {
  void* block = nullptr;
  ok(cudaMallocAsync(&block, bytes, stream));
  return static_cast<char*>(block);
}

inline CUmemoryPool default_pool() {
  CUmemoryPool pool = nullptr;
  ok(QUARRY_RAW(cuDeviceGetDefaultMemPool, 11020)(&pool, 0));
  return pool;
}

inline void set_pool_attribute(CUmemPool_attribute attribute, cuuint64_t value) {
  ok(QUARRY_RAW(cuMemPoolSetAttribute, 11020)(default_pool(), attribute, &value));
}

inline void set_release_threshold(cuuint64_t bytes) {
  set_pool_attribute(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, bytes);
}

inline void trim_pool(std::size_t kept_bytes) {
  ok(QUARRY_RAW(cuMemPoolTrimTo, 11020)(default_pool(), kept_bytes));
}

inline CUevent recorded_event(cudaStream_t stream) {
  CUevent event = nullptr;
  ok(QUARRY_RAW(cuEventCreate, 2000)(&event, 0));
  ok(QUARRY_RAW(cuEventRecord, 2000)(event, stream));
  return event;
}

/// As a program's call, which the hooks see.
inline void wait_for_event(cudaStream_t stream, CUevent event) {
  ok(QUARRY_RAW(cuStreamWaitEvent, 3020)(stream, event, 0));
}

inline void use_and_free(char* block, cudaStream_t stream) {
  write(0, stream, {block, 1_KiB, 1});
  ok(cudaFreeAsync(block, stream));
}

/// Asks for 1 GiB, in a call that Quarry passes on to the driver.
inline cudaError_t create_a_chunk(int device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
  CUmemGenericAllocationHandle chunk = 0;
  return static_cast<cudaError_t>(QUARRY_RAW(cuMemCreate, 10020)(&chunk, 1_GiB, &properties, 0));
}

inline Stats served_stats(int device = 0) {
  return Context::for_device(device).allocator()->stats();
}

inline std::size_t free_memory() {
  std::size_t free = 0;
  std::size_t total = 0;
  ok(cudaMemGetInfo(&free, &total));
  return free;
}

}  // namespace quarry::test
