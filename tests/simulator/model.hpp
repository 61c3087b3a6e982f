#pragma once

#include <cuda.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "simulator/call.hpp"
#include "simulator/machine.hpp"

// What the simulated calls do, by the file that defines them. Most have the signature of the driver
// function they stand for. To add a call, write it here and list it in driver_api.cpp or
// runtime_api.cpp. All run under the `Lock`, and throw through `fail` or `reject` on an error.
namespace quarry::sim {

// devices.cpp
Gpu& gpu_at(int ordinal);
Gpu& check_usable(Gpu& gpu);
Gpu& current_gpu();
void activate(Gpu& gpu);
void wait_for(Gpu& gpu);
void reset(Gpu& gpu);
void enable_peer_access(Gpu& owner);
void device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice device);
void device_can_access_peer(int* can, CUdevice device, CUdevice peer);
void primary_context_retain(CUcontext* context, CUdevice device);
void primary_context_release(CUdevice device);
void primary_context_reset(CUdevice device);
void primary_context_get_state(CUdevice device, unsigned* flags, int* is_active);
void context_get_flags(unsigned* flags);
void context_set_flags(unsigned flags);
Gpu& gpu_of(CUcontext context);
void forbid_while_any_stream_captures(const Gpu& gpu);
void context_get_current(CUcontext* context);
void context_set_current(CUcontext context);
void context_get_device(CUdevice* device);
void stream_get_context(CUstream handle, CUcontext* context, CUgreenCtx* green);
void context_get_id(CUcontext context, unsigned long long* id);
void context_synchronize();
void context_enable_peer_access(CUcontext peer, unsigned flags);

// streams.cpp
Stream& find_stream(CUstream handle);
Stream& use_stream(CUstream handle);
void follow_implicit_order(Stream& stream);
void add_to_device_clocks(const Stream& stream);
void submit(Stream& stream, Work work);
void wait_for(Stream& stream);
void stream_create(CUstream* handle, unsigned flags);
void stream_destroy(CUstream handle);
void stream_get_id(CUstream handle, unsigned long long* id);
void stream_get_flags(CUstream handle, unsigned* flags);
CUresult stream_query(CUstream handle);
void stream_synchronize(CUstream handle);

// events.cpp
void event_create(CUevent* handle, unsigned flags);
void event_destroy(CUevent handle);
void event_record(CUevent handle, CUstream stream_handle);
void context_record_event(CUcontext context, CUevent handle);
void context_wait_event(CUcontext context, CUevent handle);
CUresult event_query(CUevent handle);
void event_synchronize(CUevent handle);
CUresult event_elapsed_time(float* milliseconds, CUevent start, CUevent end);
void stream_wait_event(CUstream stream_handle, CUevent handle, unsigned flags);

// capture.cpp
[[noreturn]] void invalidate(Capture& capture, CUresult status, const std::string& reason);
void forbid_during_capture();
void forbid_while_capturing(const Stream& stream);
Stream* capturing_blocking_stream(const Gpu& gpu);
void leave_capture(Capture& capture);
void stream_begin_capture(CUstream handle, CUstreamCaptureMode mode);
void stream_end_capture(CUstream handle, CUgraph* graph);
void stream_is_capturing(CUstream handle, CUstreamCaptureStatus* status);
void stream_get_capture_info(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                             CUgraph* graph, const CUgraphNode** dependencies,
                             const CUgraphEdgeData** edges, std::size_t* count);
void graph_node_get_dependencies(CUgraphNode node, CUgraphNode* dependencies,
                                 CUgraphEdgeData* edges, std::size_t* count);
void thread_exchange_capture_mode(CUstreamCaptureMode* mode);

// graphs.cpp
void graph_destroy(CUgraph graph);
void graph_instantiate(CUgraphExec* executable, CUgraph graph);
void graph_launch(CUgraphExec executable, CUstream handle);
void graph_exec_destroy(CUgraphExec executable);
void user_object_create(CUuserObject* handle, void* data, CUhostFn destroy, unsigned count,
                        unsigned flags);
void user_object_release(CUuserObject handle, unsigned count);
void graph_retain_user_object(CUgraph graph, CUuserObject handle, unsigned count, unsigned flags);

// accesses.cpp
std::string describe(CUdeviceptr address, std::size_t size);
const Mapping* mapping_of(CUdeviceptr address);
std::optional<View> resolve(const Access& access, const Gpu& gpu);
void record_use(const View& view, bool writes, WorkId work_id, const Clock& clock);
void remove_mapping(CUdeviceptr address);

// memory.cpp
CUdeviceptr add_allocation(Mapping mapping);
Mapping& allocation_at(CUdeviceptr address);
void remove_allocation(CUdeviceptr address);
void memory_allocate(CUdeviceptr* address, std::size_t size);
void memory_free(CUdeviceptr address);
void memory_get_info(std::size_t* free, std::size_t* total);

// virtual_memory.cpp
void memory_get_granularity(std::size_t* bytes, const CUmemAllocationProp* properties,
                            CUmemAllocationGranularity_flags option);
void address_reserve(CUdeviceptr* address, std::size_t size, std::size_t alignment,
                     CUdeviceptr hint, unsigned long long flags);
void address_free(CUdeviceptr address, std::size_t size);
void memory_create(CUmemGenericAllocationHandle* handle, std::size_t size,
                   const CUmemAllocationProp* properties, unsigned long long flags);
void memory_release(CUmemGenericAllocationHandle handle);
void memory_map(CUdeviceptr address, std::size_t size, std::size_t offset,
                CUmemGenericAllocationHandle handle, unsigned long long flags);
void memory_unmap(CUdeviceptr address, std::size_t size);
void memory_set_access(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* grants,
                       std::size_t count);
void memory_export(void* descriptor, CUmemGenericAllocationHandle handle,
                   CUmemAllocationHandleType type, unsigned long long flags);
void memory_import(CUmemGenericAllocationHandle* handle, void* descriptor,
                   CUmemAllocationHandleType type);
void apply_grants(DeviceSet& open_to, const Gpu& owner, std::span<const CUmemAccessDesc> grants);

// memory_pools.cpp
/// The host has waited for `stream`, or with none for all.
void release_above_thresholds(std::optional<std::uint64_t> stream = std::nullopt);
void pool_create(CUmemoryPool* handle, const CUmemPoolProps* properties);
void pool_destroy(CUmemoryPool handle);
void pool_get_default(CUmemoryPool* handle, CUdevice device);
void pool_get_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value);
void pool_set_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value);
void pool_set_access(CUmemoryPool handle, const CUmemAccessDesc* grants, std::size_t count);
void pool_trim(CUmemoryPool handle, std::size_t keep);
void pool_allocate(CUdeviceptr* address, std::size_t size, CUmemoryPool handle,
                   CUstream stream_handle);
void default_pool_allocate(CUdeviceptr* address, std::size_t size, CUstream stream_handle);
void free_async(CUdeviceptr address, CUstream stream_handle);

// work.cpp
Work fill_work(CUdeviceptr address, std::size_t size, Bytes pattern);
void launch_kernel(CUstream handle, Work work);

/// What a kernel of the library does. Only the one that hashes memory does anything.
Work work_of_kernel(const void* kernel, std::size_t blocks, void** arguments);

void write_or_await_values(CUstream handle, unsigned count, CUstreamBatchMemOpParams* steps,
                           unsigned flags);
void launch_host_function(CUstream handle, CUhostFn function, void* data);
void memset_async(CUdeviceptr address, unsigned char value, std::size_t size, CUstream handle);
void copy(CUdeviceptr destination, CUdeviceptr source, std::size_t size, CUstream handle,
          bool names_peers);
void copy_async(CUdeviceptr destination, CUdeviceptr source, std::size_t size, CUstream handle);

// driver_api.cpp
void* driver_function(std::string_view name, unsigned version);

/// Runs `body` as a runtime call, which leaves a failure in the thread's last error.
template <class Body>
cudaError_t runtime_call(std::string_view function, Injection injection, Body body) {
  // The driver and the runtime number their errors alike.
  const auto error = static_cast<cudaError_t>(call(function, injection, body));
  if (error != cudaSuccess && error != cudaErrorNotReady) this_thread().last_error = error;
  return error;
}

/// Runs `body` as a runtime call that first brings up a context, as most do.
template <class Body>
cudaError_t context_call(std::string_view function, Injection injection, Body body) {
  return runtime_call(function, injection, [&] {
    Gpu*& context = this_thread().context;
    if (context == nullptr) context = &gpu_at(0);
    activate(*context);
    return body();
  });
}

}  // namespace quarry::sim
