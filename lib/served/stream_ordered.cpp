// `cuMemAllocAsync` and its relatives, for which Quarry takes the place of a GPU's default memory
// pool. A program's own pools, and requests that go into a graph, are left to the driver.

#include <algorithm>
#include <array>
#include <span>

#include "buffers/raw.hpp"
#include "platform/capture.hpp"
#include "process/environment_spec.hpp"
#include "requests/allocator_core.hpp"
#include "served/ordered_frees.hpp"
#include "served/pointers.hpp"
#include "served/shortage.hpp"
#include "served/streams.hpp"
#include "served/table.hpp"

namespace quarry::detail::served {
namespace {

/// Null if the GPU has no memory pools.
CUmemoryPool default_pool_of(ServedGpu& gpu) {
  CUmemoryPool pool = gpu.default_pool;
  if (pool == nullptr &&
      driver.cuDeviceGetDefaultMemPool(&pool, gpu.device().ordinal()) == CUDA_SUCCESS) {
    gpu.default_pool = pool;
  }
  return pool;
}

constexpr std::array reuse_rules{CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES,
                                 CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC,
                                 CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES};

/// Held while they are read, and after one has changed.
constinit Mutex reuse_rules_mutex;

/// A program that turns a rule off counts on the driver's choice of blocks, or on its never making
/// one stream wait for another. A user who names an allocator has chosen otherwise.
bool needs_drivers_pool(ServedGpu& gpu) {
  if (const std::optional<bool> known = gpu.needs_drivers_pool) return *known;
  const bool user_has_chosen = !environment_spec().empty();
  const RelaxedCapture relaxed(Epoch::current(gpu.device()));
  const auto is_off = [&](CUmemPool_attribute rule) {
    int is_on = 1;
    check(driver.cuMemPoolGetAttribute(gpu.default_pool, rule, &is_on), "querying a memory pool");
    return is_on == 0;
  };
  const std::scoped_lock lock(reuse_rules_mutex);
  const bool needs_it = !user_has_chosen && std::ranges::any_of(reuse_rules, is_off);
  gpu.needs_drivers_pool = needs_it;
  return needs_it;
}

/// With no `pool`, the request is for the current one of the stream's GPU.
CUresult allocate_on(CUstream handle, CUdeviceptr* address, std::size_t bytes, CUmemoryPool pool) {
  if (address == nullptr || bytes == 0 || bytes > largest_request || makes_own_calls ||
      !can_serve() || !is_running(handle)) {
    return passed_on;
  }
  const auto [gpu, stream] = find_stream(handle);
  if (gpu == nullptr) return passed_on;
  if (pool == nullptr) driver.cuDeviceGetMemPool(&pool, gpu->device().ordinal());
  if (pool == nullptr || pool != default_pool_of(*gpu) || needs_drivers_pool(*gpu))
    return passed_on;
  RawRecord record{.bytes = bytes, .binding = gpu->binding(), .stream = stream};
  if (const CUresult status = status_beside_captures(*record.binding->allocator)) return status;
  gpu->open_to_peers(*record.binding->allocator);
  record.origin = RawOrigin::stream_ordered;
  record.outlasts_reset = true;
  AllocatorCore& core = AllocatorCore::of(*record.binding->allocator);
  if (StreamState* state = StreamAccess::state(stream)) {
    record.keeps_stream = state->shared_from_this();  // It outlasts the stream.
  } else if (handle != CU_STREAM_LEGACY) {
    record.bare_key = bare_stream_key(core.strategy.epoch(), handle);
  }
  std::ignore = core.strategy.side_stream();  // A free may need it, and a full GPU would refuse it.
  const ZoneScope in_no_region({});  // It may be a library's, which knows nothing of regions.
  *address = 0;
  const std::uint64_t obtained_before = bytes_obtained_by_thread;
  *address = address_of(add_served_block(*gpu, record));
  if (const std::size_t grown = bytes_obtained_by_thread - obtained_before; grown != 0)
    gpu->surplus.note_growth(grown, core.strategy, *gpu);
  gpu->surplus.note_allocation(bytes);
  return CUDA_SUCCESS;
}

template <StreamZero Zero>
CUresult allocate_async(CUdeviceptr* address, std::size_t bytes, CUstream handle) {
  return allocate_on(named(handle, Zero), address, bytes, nullptr);
}

template <StreamZero Zero>
CUresult allocate_from_pool(CUdeviceptr* address, std::size_t bytes, CUmemoryPool pool,
                            CUstream handle) {
  return pool != nullptr ? allocate_on(named(handle, Zero), address, bytes, pool) : passed_on;
}

template <StreamZero Zero>
CUresult free_async(CUdeviceptr address, CUstream zero_or_handle) {
  void* const pointer = reinterpret_cast<void*>(address);
  CUstream handle = named(zero_or_handle, Zero);
  // A capture takes only the memory of graphs, and the driver refuses any other.
  if (pointer == nullptr || forked || !Sight::has_hooks() || !is_running(handle)) return passed_on;
  const ServedStream on = find_stream(handle);
  if (!Sight::sees_no_capture()) {
    const std::optional<RawRecord> known = find_raw_record(pointer, RawKind::served);
    const CUresult status =
        known ? status_beside_captures(*known->binding->allocator) : CUDA_SUCCESS;
    if (status != CUDA_SUCCESS) return status;
  }

  const std::optional<RawRecord> block = take_raw_record(pointer, RawKind::served);
  if (!block) return refuse_free(address);
  if (block->origin == RawOrigin::driver_block) {
    block->requests->deallocate_driver_block({pointer, block->bytes}, handle);
  } else if (block->origin == RawOrigin::segment) {
    wait_for_stream(block->requests->epoch(), handle);
    block->requests->deallocate_segment({pointer, block->bytes});
  } else {
    free_in_order(*block, on);
  }
  return CUDA_SUCCESS;
}

/// The GPU, if any, that Quarry has served requests for `pool` on.
ServedGpu* gpu_that_used(CUmemoryPool pool) {
  for (int ordinal = 0; ordinal < max_gpus && pool != nullptr && !forked; ++ordinal) {
    ServedGpu& gpu = ServedGpu::of(ordinal);
    if (gpu.default_pool == pool) return Epoch::running(ordinal) ? &gpu : nullptr;
  }
  return nullptr;
}

CUresult get_pool_attribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  const CUresult status = Hook("cuMemPoolGetAttribute").original(pool, attribute, value);
  ServedGpu* gpu = status == CUDA_SUCCESS ? gpu_that_used(pool) : nullptr;
  if (gpu == nullptr) return status;
  const auto add = [&](std::size_t bytes) { *static_cast<cuuint64_t*>(value) += bytes; };
  Surplus& surplus = gpu->surplus;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) add(surplus.live_bytes());
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) add(surplus.most_used_bytes);
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) add(surplus.report_reserved(*gpu));
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) add(surplus.most_reserved_bytes);
  return CUDA_SUCCESS;
}

CUresult set_pool_attribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  const CUresult status = Hook("cuMemPoolSetAttribute").original(pool, attribute, value);
  if (std::ranges::count(reuse_rules, attribute) != 0) {
    const std::scoped_lock lock(reuse_rules_mutex);
    for (int ordinal = 0; ordinal < max_gpus; ++ordinal)
      ServedGpu::of(ordinal).needs_drivers_pool = std::nullopt;
  }
  ServedGpu* gpu = status == CUDA_SUCCESS ? gpu_that_used(pool) : nullptr;
  if (gpu == nullptr) return status;
  Surplus& surplus = gpu->surplus;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) surplus.most_used_bytes = surplus.live_bytes();
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) {
    surplus.most_reserved_bytes = surplus.reserved_bytes(*gpu);
  }
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) surplus.note_new_threshold();
  return status;
}

CUresult trim_pool(CUmemoryPool pool, std::size_t kept_bytes) {
  const CUresult status = Hook("cuMemPoolTrimTo").original(pool, kept_bytes);
  ServedGpu* gpu = status == CUDA_SUCCESS ? gpu_that_used(pool) : nullptr;
  collect_survivors();
  if (gpu != nullptr) gpu->surplus.trim_to(kept_bytes, *gpu);
  return status;
}

template <Hook Wait, class... Arguments>
CUresult wait_and_release(Arguments... arguments) {
  const CUresult status = Wait.original(arguments...);
  if (status != CUDA_SUCCESS || makes_own_calls) return status;
  collect_survivors();
  Surplus::note_wait();
  return status;
}

CUresult set_pool_access(CUmemoryPool pool, const CUmemAccessDesc* grants, std::size_t count) {
  const CUresult status = Hook("cuMemPoolSetAccess").original(pool, grants, count);
  if (status != CUDA_SUCCESS || makes_own_calls || !can_serve()) return status;
  for (const Device device : Device::gpus()) {
    if (device.ordinal() >= max_gpus || default_pool_of(ServedGpu::of(device)) != pool) continue;
    for (const CUmemAccessDesc& grant : std::span(grants, count)) {
      if (grant.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE && device != grant.location.id) {
        ServedGpu::of(device).add_peer(grant.location.id);
      }
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace

void serve_stream_ordered(ServedCalls& calls) {
  using enum StreamZero;
  serve<allocate_async<legacy>>(calls, "cuMemAllocAsync");
  serve<allocate_async<per_thread>>(calls, "cuMemAllocAsync_ptsz");
  serve<allocate_from_pool<legacy>>(calls, "cuMemAllocFromPoolAsync");
  serve<allocate_from_pool<per_thread>>(calls, "cuMemAllocFromPoolAsync_ptsz");
  serve<free_async<legacy>>(calls, "cuMemFreeAsync");
  serve<free_async<per_thread>>(calls, "cuMemFreeAsync_ptsz");
  serve<get_pool_attribute>(calls, "cuMemPoolGetAttribute");
  serve<set_pool_attribute>(calls, "cuMemPoolSetAttribute");
  serve<trim_pool>(calls, "cuMemPoolTrimTo");
  serve<wait_and_release<"cuCtxSynchronize">>(calls, "cuCtxSynchronize");
  serve<wait_and_release<"cuCtxSynchronize_v2", CUcontext>>(calls, "cuCtxSynchronize_v2");
  serve<wait_and_release<"cuEventSynchronize", CUevent>>(calls, "cuEventSynchronize");
  serve<wait_and_release<"cuStreamSynchronize", CUstream>>(calls, "cuStreamSynchronize");
  serve<wait_and_release<"cuStreamSynchronize_ptsz", CUstream>>(calls, "cuStreamSynchronize_ptsz");
  serve<set_pool_access>(calls, "cuMemPoolSetAccess");
}

}  // namespace quarry::detail::served
