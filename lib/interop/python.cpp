// What the Python package needs beyond quarry.h, cupy.cpp and python_labels.cpp. None of it is
// public.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>

#include <quarry/detail/frameworks.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "interop/c_status.hpp"
#include "requests/allocator_access.hpp"
#include "requests/allocator_core.hpp"
#include "served/idle_memory.hpp"
#include "strategies/spec_checks.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

void for_each_framework_allocator(int device, const auto& visit) {
  for (const auto& allocator : framework_allocators()) {
    if (allocator->device() == device) visit(AllocatorCore::of(*allocator));
  }
}

}  // namespace

extern "C" {

/// Checks all of a built-in strategy's spec that needs no device.
QUARRY_API quarry_status quarry_python_check_spec(const char* text) {
  return status_of_call([&] {
    const Spec spec(text);
    check_options(spec, strategy_for(spec));
  });
}

QUARRY_API quarry_status quarry_python_trim_to(int device, std::size_t kept_bytes) {
  return status_of_call([&] {
    for_each_framework_allocator(device, [&](AllocatorCore& core) {
      if (core.strategy.can_trim()) core.trim(kept_bytes);
    });
  });
}

QUARRY_API quarry_status quarry_python_allocate_for_every_stream(int device, std::size_t bytes,
                                                                 void** pointer) {
  return status_of_call([&] {
    RawRecord record{.bytes = bytes, .binding = framework_binding(device)};
    // With the hooks it is as from `cudaMalloc`, and so has an IPC handle.
    const StrategyTraits& traits = AllocatorCore::of(*record.binding->allocator).strategy.traits();
    if (Sight::has_hooks() && traits.has_driver_blocks) {
      record.origin = RawOrigin::driver_block;
      served::watch_idle_memory(served::ServedGpu::of(record.binding->allocator->device()));
    }
    *pointer = bytes != 0 ? add_raw_block(record, default_alignment) : nullptr;
  });
}

/// Does nothing, and returns false, if the free would have to wait for the device.
QUARRY_API bool quarry_python_free_without_waiting(void* pointer) {
  if (find_raw_record(pointer, RawKind::served)) return false;
  const std::optional<RawBlock> block = find_raw(pointer);
  if (block && !requests_of(*block->allocator).can_hold_back(pointer)) return false;
  free_raw_without_waiting(pointer);
  return true;
}

QUARRY_API void quarry_python_free_after_waiting(void* pointer) {
  if (find_raw_record(pointer, RawKind::served)) {
    check_quietly(cudaFree(pointer), "free an array");
  } else {
    free_raw(pointer);
  }
}

/// Waits for the device, if enough has been freed without waiting.
QUARRY_API void quarry_python_finish_frees(int device) {
  attempt("finish frees", [&] {
    for_each_framework_allocator(device,
                                 [](AllocatorCore& core) { core.requests.flush_full_batch(); });
  });
}

/// Changes with each reset. It is 0 while the device's primary context is not running.
QUARRY_API std::uint64_t quarry_python_epoch(int device) {
  return Epoch::running(device).value_or(Epoch()).id();
}

/// Gives back what a reset has left of the frameworks' memory, and returns whether there was any.
/// Only a running device takes memory back, so it then starts the device again.
QUARRY_API bool quarry_python_release_after_reset(int device) {
  bool had_any = false;
  attempt("release memory after a reset", [&] {
    for_each_framework_allocator(device, [&](AllocatorCore& core) {
      if (!core.strategy.epoch().has_ended() || core.reserved.bytes() == 0) return;
      had_any = true;
      std::ignore = Epoch::current(device);
      free_blocks_lost_in_reset(device);
      core.recovery.take_back_freed_blocks();
      if (core.strategy.traits().cache_survives_reset) core.strategy.trim(0);
    });
  });
  return had_any;
}

}  // extern "C"
}  // namespace quarry::detail
