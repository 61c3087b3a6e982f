#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdlib>
#include <map>
#include <string>
#include <string_view>

#include "simulator/model.hpp"
#include "simulator/pointers.hpp"
#include "simulator/preload.hpp"

namespace quarry::sim {
namespace {

struct Entry {
  unsigned version;
  void* function;
  void* through_hook;
};

// The conversion to the header's pointer type checks the model's signature.
#define QUARRY_AS(Function, ...) \
  reinterpret_cast<void*>(static_cast<Function>([](auto... arguments) { return __VA_ARGS__; }))
#define QUARRY_SERVE(name, version, injection, model)                                         \
  {                                                                                           \
    #name, {                                                                                  \
      version,                                                                                \
          QUARRY_AS(PFN_##name##_v##version,                                                  \
                    call(#name, Injection::injection, [&] { return model(arguments...); })),  \
          QUARRY_AS(PFN_##name##_v##version,                                                  \
                    call_through_hook(std::integral_constant<std::size_t, hook_for(#name)>(), \
                                      arguments...))                                          \
    }                                                                                         \
  }

std::map<std::string_view, Entry> make_entries() {
  return {
      QUARRY_SERVE(cuCtxEnablePeerAccess, 4000, allowed, context_enable_peer_access),
      QUARRY_SERVE(cuCtxGetCurrent, 4000, never, context_get_current),
      QUARRY_SERVE(cuCtxGetDevice, 2000, never, context_get_device),
      QUARRY_SERVE(cuCtxGetFlags, 7000, allowed, context_get_flags),
      QUARRY_SERVE(cuCtxGetId, 12000, never, context_get_id),
      QUARRY_SERVE(cuCtxRecordEvent, 12050, allowed, context_record_event),
      QUARRY_SERVE(cuCtxSetCurrent, 4000, never, context_set_current),
      QUARRY_SERVE(cuCtxSetFlags, 12010, allowed, context_set_flags),
      QUARRY_SERVE(cuCtxSynchronize, 2000, allowed, context_synchronize),
      QUARRY_SERVE(cuCtxWaitEvent, 12050, allowed, context_wait_event),
      QUARRY_SERVE(cuDeviceCanAccessPeer, 4000, allowed, device_can_access_peer),
      QUARRY_SERVE(cuDeviceGetAttribute, 2000, allowed, device_get_attribute),
      QUARRY_SERVE(cuDeviceGetDefaultMemPool, 11020, never, pool_get_default),
      QUARRY_SERVE(cuDeviceGetMemPool, 11020, never, pool_get_default),
      QUARRY_SERVE(cuDevicePrimaryCtxGetState, 7000, allowed, primary_context_get_state),
      QUARRY_SERVE(cuDevicePrimaryCtxRelease, 11000, never, primary_context_release),
      QUARRY_SERVE(cuDevicePrimaryCtxReset, 11000, never, primary_context_reset),
      QUARRY_SERVE(cuDevicePrimaryCtxRetain, 7000, allowed, primary_context_retain),
      QUARRY_SERVE(cuEventCreate, 2000, allowed, event_create),
      QUARRY_SERVE(cuEventDestroy, 4000, never, event_destroy),
      QUARRY_SERVE(cuEventElapsedTime, 12080, allowed, event_elapsed_time),
      QUARRY_SERVE(cuEventQuery, 2000, allowed, event_query),
      QUARRY_SERVE(cuEventRecord, 2000, allowed, event_record),
      QUARRY_SERVE(cuEventSynchronize, 2000, allowed, event_synchronize),
      QUARRY_SERVE(cuGraphNodeGetDependencies, 12030, allowed, graph_node_get_dependencies),
      QUARRY_SERVE(cuGraphRetainUserObject, 11030, allowed, graph_retain_user_object),
      QUARRY_SERVE(cuLaunchHostFunc, 10000, allowed, launch_host_function),
      QUARRY_SERVE(cuIpcCloseMemHandle, 4010, never, memory_free),
      QUARRY_SERVE(cuIpcGetMemHandle, 4010, allowed, ipc_get_handle),
      QUARRY_SERVE(cuIpcOpenMemHandle, 11000, allowed, ipc_open_handle),
      QUARRY_SERVE(cuMemAddressFree, 10020, never, address_free),
      QUARRY_SERVE(cuMemAddressReserve, 10020, allowed, address_reserve),
      QUARRY_SERVE(cuMemAlloc, 3020, allowed, memory_allocate),
      QUARRY_SERVE(cuMemAllocAsync, 11020, allowed, default_pool_allocate),
      QUARRY_SERVE(cuMemAllocFromPoolAsync, 11020, allowed, pool_allocate),
      QUARRY_SERVE(cuMemAllocManaged, 6000, allowed, managed_allocate),
      QUARRY_SERVE(cuMemCreate, 10020, allowed, memory_create),
      QUARRY_SERVE(cuMemExportToShareableHandle, 10020, allowed, memory_export),
      QUARRY_SERVE(cuMemFree, 3020, never, memory_free),
      QUARRY_SERVE(cuMemFreeAsync, 11020, never, free_async),
      QUARRY_SERVE(cuMemFreeHost, 2000, never, host_free),
      QUARRY_SERVE(cuMemGetAddressRange, 3020, allowed, memory_get_address_range),
      QUARRY_SERVE(cuMemGetAllocationGranularity, 10020, allowed, memory_get_granularity),
      QUARRY_SERVE(cuMemGetInfo, 3020, allowed, memory_get_info),
      QUARRY_SERVE(cuMemHostAlloc, 2020, allowed, host_allocate),
      QUARRY_SERVE(cuMemHostGetDevicePointer, 3020, allowed, host_get_device_pointer),
      QUARRY_SERVE(cuMemHostRegister, 6050, allowed, host_register),
      QUARRY_SERVE(cuMemHostUnregister, 4000, never, host_unregister),
      QUARRY_SERVE(cuMemImportFromShareableHandle, 10020, allowed, memory_import),
      QUARRY_SERVE(cuMemMap, 10020, allowed, memory_map),
      QUARRY_SERVE(cuMemPoolCreate, 11020, allowed, pool_create),
      QUARRY_SERVE(cuMemPoolDestroy, 11020, never, pool_destroy),
      QUARRY_SERVE(cuMemPoolGetAttribute, 11020, allowed, pool_get_attribute),
      QUARRY_SERVE(cuMemPoolSetAccess, 11020, allowed, pool_set_access),
      QUARRY_SERVE(cuMemPoolSetAttribute, 11020, allowed, pool_set_attribute),
      QUARRY_SERVE(cuMemPoolTrimTo, 11020, never, pool_trim),
      QUARRY_SERVE(cuMemPrefetchAsync, 12020, allowed, managed_prefetch),
      QUARRY_SERVE(cuMemRelease, 10020, never, memory_release),
      QUARRY_SERVE(cuMemRetainAllocationHandle, 11000, allowed, memory_retain_chunk),
      QUARRY_SERVE(cuMemSetAccess, 10020, allowed, memory_set_access),
      QUARRY_SERVE(cuMemUnmap, 10020, never, memory_unmap),
      QUARRY_SERVE(cuMemcpyAsync, 4000, allowed, copy_async),
      QUARRY_SERVE(cuMemsetD8Async, 3020, allowed, memset_async),
      QUARRY_SERVE(cuPointerGetAttribute, 4000, allowed, pointer_get_attribute),
      QUARRY_SERVE(cuPointerGetAttributes, 7000, allowed, pointer_get_attributes),
      QUARRY_SERVE(cuPointerSetAttribute, 6000, allowed, pointer_set_attribute),
      QUARRY_SERVE(cuStreamBeginCapture, 10010, allowed, stream_begin_capture),
      QUARRY_SERVE(cuStreamBatchMemOp, 11070, allowed, write_or_await_values),
      QUARRY_SERVE(cuStreamCreate, 2000, allowed, stream_create),
      QUARRY_SERVE(cuStreamDestroy, 4000, never, stream_destroy),
      QUARRY_SERVE(cuStreamEndCapture, 10000, never, stream_end_capture),
      QUARRY_SERVE(cuStreamGetCaptureInfo, 12030, allowed, stream_get_capture_info),
      QUARRY_SERVE(cuStreamGetCtx, 12050, never, stream_get_context),
      QUARRY_SERVE(cuStreamGetFlags, 5050, allowed, stream_get_flags),
      QUARRY_SERVE(cuStreamGetId, 12000, allowed, stream_get_id),
      QUARRY_SERVE(cuStreamIsCapturing, 10000, allowed, stream_is_capturing),
      QUARRY_SERVE(cuStreamQuery, 2000, allowed, stream_query),
      QUARRY_SERVE(cuStreamSynchronize, 2000, allowed, stream_synchronize),
      QUARRY_SERVE(cuStreamWaitEvent, 3020, allowed, stream_wait_event),
      QUARRY_SERVE(cuThreadExchangeStreamCaptureMode, 10010, never, thread_exchange_capture_mode),
      QUARRY_SERVE(cuUserObjectCreate, 11030, allowed, user_object_create),
      QUARRY_SERVE(cuUserObjectRelease, 11030, never, user_object_release),
  };
}

#undef QUARRY_SERVE
#undef QUARRY_AS

const std::map<std::string_view, Entry>& entries() {
  static const auto* const all = new auto(make_entries());  // Outlives the exit handlers.
  return *all;
}

void* original_of(void* function) {
  for (const auto& [name, entry] : entries()) {
    if (entry.through_hook == function) return entry.function;
  }
  return function;
}

constinit std::atomic<bool> has_hooks{false};

}  // namespace

void preload() {
  for (const auto& [name, entry] : entries()) {
    const std::size_t hook = hook_for(name);
    if (hook < detail::hooked_names.size()) quarry_preload_link.originals.at(hook) = entry.function;
  }
  quarry_preload_link.get_current_context = entries().at("cuCtxGetCurrent").function;
  has_hooks = true;
}

bool is_preloaded() {
  if (!has_hooks && std::getenv("QUARRY_SIMULATE_PRELOAD") != nullptr) preload();
  return has_hooks;
}

void* driver_function(std::string_view name, unsigned version) {
  const auto found = entries().find(name);
  if (found == entries().end() || machine().missing_functions.contains(name)) return nullptr;
  if (version != found->second.version) {
    report(std::string(name) + " is simulated only in its form of version " +
           std::to_string(found->second.version));
  }
  const bool is_hooked = is_preloaded() && hook_for(name) < detail::hooked_names.size();
  return is_hooked ? found->second.through_hook : found->second.function;
}

}  // namespace quarry::sim

constinit quarry::detail::PreloadLink quarry_preload_link{.original_of = quarry::sim::original_of,
                                                          .idle_period_ms = 0};
