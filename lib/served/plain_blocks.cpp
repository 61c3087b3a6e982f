// `cuMemAlloc`, `cuMemAllocPitch` and `cuMemFree`. A bad argument goes on to the driver, which
// answers it with its own error.

#include <limits>

#include <quarry/detail/alignment.hpp>
#include <quarry/error.hpp>

#include "accounting/label.hpp"
#include "buffers/raw.hpp"
#include "requests/allocator_core.hpp"
#include "served/gpus.hpp"
#include "served/idle_memory.hpp"
#include "served/ordered_frees.hpp"
#include "served/pointers.hpp"
#include "served/shortage.hpp"
#include "served/table.hpp"
#include "served/watchers.hpp"

namespace quarry::detail::served {
namespace {

/// PyTorch's own allocator asks for whole pages, and Quarry's own calls meanwhile for a byte. The
/// debugging options would write into what PyTorch takes for its own.
CUresult allocate_segment(CUdeviceptr* address, std::size_t bytes) {
  const auto is_served = set_for_scope(makes_own_calls, false);
  ServedGpu* gpu = bytes % (2 * mib) == 0 ? current_gpu() : nullptr;
  if (gpu == nullptr) return passed_on;
  RawRecord record{.bytes = bytes, .binding = gpu->binding(), .origin = RawOrigin::segment};
  const AllocatorCore& core = AllocatorCore::of(*record.binding->allocator);
  if (!core.strategy.traits().has_driver_blocks || core.debug.touches_blocks() ||
      !can_export_chunks(gpu->device())) {
    return passed_on;
  }
  const auto is_own = set_for_scope(makes_own_calls, true);
  const bool may_spill =
      foreign_memory == ForeignCalls::Memory::spilled && core.reserved.away.spill_limit != 0;
  gpu->open_to_peers(*record.binding->allocator);
  *address = 0;
  try {
    *address = address_of(add_raw_block(record, texture_alignment));
  } catch (const OutOfMemory&) {
    if (!may_spill) return passed_on;  // The pool may lack only addresses.
    const ZoneScope spilled({.is_spilled = true});
    *address = address_of(add_raw_block(record, texture_alignment));
  }
  return CUDA_SUCCESS;
}

/// Only the pool's chunks can be on the host, so a block that spills is a request of its own. As
/// for any other block, the user's handler comes last.
void* add_driver_block_or_spill(const ServedGpu& gpu, RawRecord& record) {
  Allocator& allocator = *record.binding->allocator;
  const auto add = [&](RawOrigin origin) {
    const auto has_fallback = set_for_scope(request_has_fallback, true);
    record.origin = origin;
    return add_raw_block(record, texture_alignment);
  };
  while (true) {
    try {
      return add(RawOrigin::driver_block);
    } catch (const OutOfMemory&) {
      gpu.open_to_peers(allocator);
    }
    try {
      const ZoneScope spilled({.is_spilled = true});
      return add(RawOrigin::plain);
    } catch (const OutOfMemory&) {
      AllocatorCore& core = AllocatorCore::of(allocator);
      if (core.recovery.ask_handler(record.bytes)) continue;
      core.requests.trace_refusal(record.bytes, CU_STREAM_LEGACY, current_label());
      throw;
    }
  }
}

CUresult allocate_plain(CUdeviceptr* address, std::size_t bytes) {
  if (address == nullptr || bytes == 0 || bytes > largest_request) return passed_on;
  if (foreign_memory != ForeignCalls::Memory::drivers) return allocate_segment(address, bytes);
  ServedGpu* gpu = current_gpu();
  if (gpu == nullptr) return passed_on;
  RawRecord record{.bytes = bytes, .binding = gpu->binding()};
  Allocator& allocator = *record.binding->allocator;
  if (const CUresult status = status_beside_captures(allocator)) return status;
  const AllocatorCore& core = AllocatorCore::of(allocator);
  const bool has_driver_blocks = core.strategy.traits().has_driver_blocks;
  record.origin = has_driver_blocks ? RawOrigin::driver_block : RawOrigin::plain;
  has_driver_blocks ? watch_idle_memory(*gpu) : gpu->open_to_peers(allocator);
  *address = 0;
  const bool may_spill = has_driver_blocks && core.reserved.away.spill_limit != 0;
  *address = address_of(may_spill ? add_driver_block_or_spill(*gpu, record)
                                  : add_served_block(*gpu, record));
  return CUDA_SUCCESS;
}

CUresult allocate_pitched(CUdeviceptr* address, std::size_t* pitch, std::size_t width,
                          std::size_t height, unsigned element_bytes) {
  constexpr std::size_t largest_side = std::numeric_limits<int>::max() - texture_alignment;
  if (pitch == nullptr || width > largest_side || height > largest_side ||
      (element_bytes != 4 && element_bytes != 8 && element_bytes != 16)) {
    return passed_on;
  }
  const std::size_t row_bytes = round_up(width, texture_alignment);
  const CUresult status = allocate_plain(address, row_bytes * height);
  if (status == CUDA_SUCCESS) *pitch = row_bytes;
  return status;
}

/// The error that a kernel has left in the current context, if there is one.
CUresult kernels_fault() {
  unsigned long long id = 0;
  const CUresult status = driver.cuCtxGetId(nullptr, &id);
  const bool has_no_context =
      status == CUDA_ERROR_INVALID_CONTEXT || status == CUDA_ERROR_CONTEXT_IS_DESTROYED;
  return has_no_context ? CUDA_SUCCESS : status;
}

CUresult free_plain(CUdeviceptr address) {
  void* const pointer = reinterpret_cast<void*>(address);
  if (pointer == nullptr || forked) return passed_on;
  if (pointer == shown_free) return CUDA_SUCCESS;
  const auto is_freeing = set_for_scope(is_in_programs_free, true);  // It may end an allocator.
  const std::optional<RawRecord> block = find_raw_record(pointer, RawKind::served);
  if (!block) return refuse_free(address);
  const Epoch& epoch = block->requests->epoch();
  if (epoch.is_in_host_function()) return CUDA_ERROR_NOT_PERMITTED;
  Allocator& allocator = *block->binding->allocator;
  if (const CUresult status = status_beside_captures(allocator)) return status;
  if (block->origin != RawOrigin::stream_ordered) {
    AllocatorCore::of(allocator).requests.root().batched_frees.wait_for_device();
  } else if (const CUresult fault = kernels_fault()) {
    return fault;
  }

  // Another thread may have freed it meanwhile.
  if (!take_raw_record(pointer, RawKind::served)) return CUDA_ERROR_INVALID_VALUE;
  if (block->origin == RawOrigin::stream_ordered) {
    free_at_once(*block);
  } else if (block->origin == RawOrigin::segment) {
    block->requests->deallocate_segment({pointer, block->bytes});
  } else if (block->origin == RawOrigin::plain) {
    block->requests->deallocate(pointer, block->bytes,
                                AllocatorCore::of(allocator).strategy.side_stream());
  } else {
    // Only the driver knows which other GPUs' work its free waits for.
    if (ServedGpu::of(block->device()).peers != 0) {
      std::ignore = DriverBlocks::look_up(address, DriverBlocks::Reuse::never);
    }
    block->requests->deallocate_driver_block({pointer, block->bytes}, nullptr);
  }
  return CUDA_SUCCESS;
}

CUresult enable_peer_access(CUcontext owner, unsigned flags) {
  const CUresult status = Hook("cuCtxEnablePeerAccess").original(owner, flags);
  ServedGpu* gpu = status == CUDA_SUCCESS && can_serve() ? gpu_of(owner) : nullptr;
  CUdevice user = 0;
  if (gpu != nullptr && driver.cuCtxGetDevice(&user) == CUDA_SUCCESS) gpu->add_peer(user);
  return status;
}

}  // namespace

void serve_plain_blocks(ServedCalls& calls) {
  serve<allocate_plain>(calls, "cuMemAlloc_v2");
  serve<allocate_pitched>(calls, "cuMemAllocPitch_v2");
  serve<free_plain>(calls, "cuMemFree_v2");
  serve<enable_peer_access>(calls, "cuCtxEnablePeerAccess");
}

}  // namespace quarry::detail::served
