#include <string>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

CUcontext handle_of(Gpu* gpu) { return reinterpret_cast<CUcontext>(gpu); }

}  // namespace

Gpu& gpu_of(CUcontext context) {
  for (Gpu& gpu : machine().gpus) {
    if (handle_of(&gpu) == context) return gpu;
  }
  reject(CUDA_ERROR_INVALID_CONTEXT, "use of an unknown context");
}

Gpu& gpu_at(int ordinal) {
  if (ordinal < 0 || ordinal >= device_count) fail(CUDA_ERROR_INVALID_DEVICE);
  return machine().gpus.at(ordinal);
}

Gpu& check_usable(Gpu& gpu) {
  if (gpu.context_id == 0) fail(CUDA_ERROR_CONTEXT_IS_DESTROYED);
  if (gpu.sticky_error != CUDA_SUCCESS) fail(gpu.sticky_error);
  return gpu;
}

Gpu& current_gpu() {
  if (this_thread().context == nullptr) fail(CUDA_ERROR_INVALID_CONTEXT);
  return check_usable(*this_thread().context);
}

void activate(Gpu& gpu) {
  if (gpu.context_id == 0) gpu.context_id = machine().next_id();
}

void wait_for(Gpu& gpu) {
  note_host_wait();
  machine().schedule.finish(gpu.all_work);
  gpu.all_work = gpu.blocking_work = gpu.awaited_work = {};
}

// Virtual memory, memory pools, graphs and user objects belong to no context, and survive.
void reset(Gpu& gpu) {
  Machine& m = machine();
  wait_for(gpu);
  for (const Stream* stream : std::vector(m.capturing)) {
    if (stream->gpu == &gpu && stream->position.capture) leave_capture(*stream->position.capture);
  }
  m.streams.remove_if([&](const Stream& stream) { return stream.gpu == &gpu; });
  m.events.remove_if([&](const Event& event) { return event.gpu == &gpu; });
  m.arrays.remove_if([&](const Array& array) { return array.gpu == &gpu; });
  std::erase_if(m.default_streams, [&](const auto& entry) { return entry.second.gpu == &gpu; });
  for (auto next = m.mappings.begin(); next != m.mappings.end();) {
    const auto& [address, mapping] = *next++;
    const bool survives = mapping.pool || mapping.origin == Mapping::Origin::virtual_memory;
    if (!survives && &mapping.storage->memory.gpu() == &gpu) remove_allocation(address);
  }
  for (Gpu& other : m.gpus) other.open_to.reset(gpu.ordinal);
  gpu.open_to.reset();
  gpu.sticky_error = CUDA_SUCCESS;
  gpu.context_id = 0;
}

void enable_peer_access(Gpu& owner) {
  const Gpu& gpu = current_gpu();
  if (!gpu.is_peer_of(check_usable(owner))) fail(CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
  if (owner.open_to.test(gpu.ordinal)) fail(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  owner.open_to.set(gpu.ordinal);
}

void device_get_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const Gpu& gpu = gpu_at(device);
  const std::map<CUdevice_attribute, int> attributes{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
      {CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, 1},
      {CU_DEVICE_ATTRIBUTE_INTEGRATED, 0},
      {CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, -1},
      {CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, 1},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, gpu.has_virtual_memory() ? 1 : 0},
      {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, gpu.has_memory_pools() ? 1 : 0},
  };
  if (!attributes.contains(attribute)) {
    reject(CUDA_ERROR_INVALID_VALUE,
           "attribute " + std::to_string(attribute) + " is not simulated");
  }
  *value = attributes.at(attribute);
}

void device_can_access_peer(int* can, CUdevice device, CUdevice peer) {
  *can = gpu_at(device).is_peer_of(gpu_at(peer)) ? 1 : 0;
}

void primary_context_retain(CUcontext* context, CUdevice device) {
  activate(gpu_at(device));
  *context = handle_of(&gpu_at(device));
}

// The runtime keeps a reference of its own, so no release is the last.
void primary_context_release(CUdevice device) { gpu_at(device); }

void primary_context_reset(CUdevice device) { reset(gpu_at(device)); }

void primary_context_get_state(CUdevice device, unsigned* flags, int* is_active) {
  *flags = gpu_at(device).context_flags;
  *is_active = gpu_at(device).context_id != 0 ? 1 : 0;
}

void context_get_flags(unsigned* flags) { *flags = current_gpu().context_flags; }

void context_set_flags(unsigned flags) { current_gpu().context_flags = flags; }

void context_get_current(CUcontext* context) {
  const Thread& thread = this_thread();
  *context = thread.other_context != nullptr ? reinterpret_cast<CUcontext>(thread.other_context)
                                             : handle_of(thread.context);
}

void context_set_current(CUcontext context) {
  Thread& thread = this_thread();
  thread.other_context = nullptr;
  for (OtherContext& other : machine().other_contexts) {
    if (reinterpret_cast<CUcontext>(&other) != context) continue;
    thread.other_context = &other;
    context = handle_of(other.gpu);
  }
  thread.context = context == nullptr ? nullptr : &gpu_of(context);
}

void context_get_device(CUdevice* device) { *device = current_gpu().ordinal; }

void stream_get_context(CUstream handle, CUcontext* context, CUgreenCtx* green) {
  const bool is_default = handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  OtherContext* other = is_default ? this_thread().other_context : nullptr;
  *green = other != nullptr && other->is_green ? reinterpret_cast<CUgreenCtx>(other) : nullptr;
  *context = other != nullptr && !other->is_green ? reinterpret_cast<CUcontext>(other)
                                                  : handle_of(find_stream(handle).gpu);
}

void context_get_id(CUcontext context, unsigned long long* id) {
  const Gpu* gpu = context == nullptr ? this_thread().context : &gpu_of(context);
  if (gpu == nullptr) fail(CUDA_ERROR_INVALID_CONTEXT);
  if (gpu->context_id == 0) fail(CUDA_ERROR_CONTEXT_IS_DESTROYED);
  if (context == nullptr && gpu->sticky_error != CUDA_SUCCESS) fail(gpu->sticky_error);
  const OtherContext* other = context == nullptr ? this_thread().other_context : nullptr;
  *id = other != nullptr ? other->id : gpu->context_id;
}

void forbid_while_any_stream_captures(const Gpu& gpu) {
  for (const Stream* stream : machine().capturing) {
    if (stream->gpu == &gpu) forbid_while_capturing(*stream);
  }
}

void context_synchronize() {
  Gpu& gpu = current_gpu();
  forbid_while_any_stream_captures(gpu);
  wait_for(gpu);
  release_above_thresholds();
}

void context_enable_peer_access(CUcontext peer, unsigned flags) {
  if (flags != 0) reject(CUDA_ERROR_INVALID_VALUE, "the flags must be zero");
  enable_peer_access(gpu_of(peer));
}

}  // namespace quarry::sim
