// Questions about pointers and about free memory. The driver answers them for its own allocations
// and for the pool's chunks, and these handlers put that right for the program's blocks.

#include "served/pointers.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "buffers/raw.hpp"
#include "buffers/sleep.hpp"
#include "platform/barrier.hpp"
#include "platform/sight.hpp"
#include "process/registry.hpp"
#include "requests/allocator_access.hpp"
#include "requests/allocator_core.hpp"
#include "served/gpus.hpp"
#include "served/idle_memory.hpp"
#include "served/ipc.hpp"
#include "served/names.hpp"
#include "served/table.hpp"

namespace quarry::detail::served {
namespace {

using Reuse = DriverBlocks::Reuse;
using State = DriverBlocks::State;

/// No process has memory here.
constexpr CUdeviceptr nowhere = 0x1000;

/// The driver takes a freed block that Quarry keeps for a live one. Asked about `nowhere` in its
/// place, it answers as it would have.
CUdeviceptr unless_freed(CUdeviceptr address, Reuse reuse) {
  return DriverBlocks::look_up(address, reuse) == State::idle ? nowhere : address;
}

/// The allocator, if any, whose pool has a chunk at `address`, live or free.
std::shared_ptr<Allocator> pool_at(CUdeviceptr address) {
  if (forked || !Sight::has_hooks()) return nullptr;
  for (auto& allocator : all_allocators()) {
    const StrategyCalls& strategy = AllocatorCore::of(*allocator).strategy;
    BuiltinAllocator* builtin = strategy.device().is_host() ? nullptr : strategy.builtin();
    if (builtin != nullptr && builtin->has_chunk_at(address)) {
      return std::move(allocator);
    }
  }
  return nullptr;
}

/// Whether the attribute is a name that no later block may have.
bool names_the_block(CUpointer_attribute attribute) {
  return attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID ||
         attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS;
}

template <class Value>
void store(void* place, Value value) {
  *static_cast<Value*>(place) = value;
}

/// Makes a block pass for `cudaMallocAsync`'s if it is stream-ordered, and else for `cudaMalloc`'s.
void correct(CUpointer_attribute attribute, void* value, const RawRecord& block) {
  const bool is_ordered = block.origin == RawOrigin::stream_ordered;
  const bool is_virtual = block.passes_for_plain();
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return store(value, address_of(block.pointer));
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return store(value, block.bytes);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      if (block.syncs_memops) store(value, true);
      return;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      if (is_ordered) store(value, ServedGpu::of(block.device()).default_pool.load());
      return;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      if (is_virtual) store(value, block.requests->epoch().context());
      return;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      if (is_virtual || is_ordered) store(value, name_of(block).range.buffer_id);
      return;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      if (is_virtual && is_exportable(block)) store(value, true);
      return;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      if (is_virtual) store(value, CU_MEM_HANDLE_TYPE_NONE);
      return;
    default:
      return;
  }
}

void correct(CUpointer_attribute attribute, void* value, const PlainRange& block) {
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return store(value, block.start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return store(value, block.bytes);
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return store(value, block.context);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return store(value, block.buffer_id);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return store(value, CU_MEM_HANDLE_TYPE_NONE);
    default:
      return;
  }
}

/// Any other attribute costs no search.
bool may_need_correction(CUpointer_attribute attribute) {
  constexpr std::array corrected{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                 CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                                 CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                 CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                                 CU_POINTER_ATTRIBUTE_CONTEXT,
                                 CU_POINTER_ATTRIBUTE_BUFFER_ID,
                                 CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                                 CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES};
  return std::ranges::count(corrected, attribute) != 0;
}

/// The driver calls a chunk on the host pinned memory, but the program asked for a GPU's.
void correct_host_chunk(std::span<const CUpointer_attribute> attributes, void** values,
                        CUdeviceptr address) {
  const std::optional<Device> owner = owner_of_host_chunk(reinterpret_cast<void*>(address));
  for (std::size_t index = 0; owner && index < attributes.size(); ++index) {
    void* const value = values[index];
    if (value == nullptr) continue;
    if (attributes[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) store(value, CU_MEMORYTYPE_DEVICE);
    if (attributes[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) store(value, owner->ordinal());
    if (attributes[index] == CU_POINTER_ATTRIBUTE_HOST_POINTER) store<void*>(value, nullptr);
  }
}

void correct_all(std::span<const CUpointer_attribute> attributes, void** values,
                 CUdeviceptr address) {
  correct_host_chunk(attributes, values, address);
  if (std::ranges::none_of(attributes, may_need_correction)) return;
  const auto correct_for = [&](const auto& block) {
    for (std::size_t index = 0; block && index < attributes.size(); ++index) {
      if (values[index] != nullptr) correct(attributes[index], values[index], *block);
    }
  };
  correct_for(block_around(address));
  correct_for(named_range_around(address));
  correct_for(opened_range_around(address));
}

CUresult get_attribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const CUresult status =
      Hook("cuPointerGetAttribute")
          .original(value, attribute, unless_freed(address, Reuse{names_the_block(attribute)}));
  if (status == CUDA_SUCCESS) correct_all({&attribute, 1}, &value, address);
  return status;
}

/// `cudaPointerGetAttributes` asks for these, and has no field for the context. So only a freed
/// block or a chunk on the host needs another answer than the driver's.
bool is_runtimes_query(std::span<const CUpointer_attribute> attributes) {
  static constexpr std::array of_runtime{
      CU_POINTER_ATTRIBUTE_CONTEXT,        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
      CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
      CU_POINTER_ATTRIBUTE_IS_MANAGED,     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  return attributes.size() == of_runtime.size() &&
         std::memcmp(attributes.data(), of_runtime.data(), sizeof of_runtime) == 0;
}

CUresult get_attributes(unsigned count, CUpointer_attribute* attributes, void** values,
                        CUdeviceptr address) {
  if (attributes == nullptr) return passed_on;
  const std::span asked(attributes, count);
  const bool is_runtimes = is_runtimes_query(asked);
  const Reuse reuse{!is_runtimes && std::ranges::any_of(asked, names_the_block)};
  const CUresult status = Hook("cuPointerGetAttributes")
                              .original(count, attributes, values, unless_freed(address, reuse));
  if (status != CUDA_SUCCESS) return status;
  is_runtimes ? correct_host_chunk(asked, values, address) : correct_all(asked, values, address);
  return status;
}

CUresult get_address_range(CUdeviceptr* start, std::size_t* bytes, CUdeviceptr address) {
  // A driver block may be longer than the program has asked for.
  const bool is_in_no_block =
      DriverBlocks::look_up(address, Reuse::unchanged) != State::foreign && !block_around(address);
  const CUresult status =
      Hook("cuMemGetAddressRange_v2").original(start, bytes, is_in_no_block ? nowhere : address);
  constexpr std::array range{CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                             CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  if (status == CUDA_SUCCESS)
    correct_all(range, std::array<void*, 2>{start, bytes}.data(), address);
  return status;
}

/// Whoever got a block's first chunk would take it for the whole range.
CUresult retain_chunk(CUmemGenericAllocationHandle* /*chunk*/, void* pointer) {
  const CUdeviceptr address = address_of(pointer);
  return block_around(address) || opened_range_around(address) ? CUDA_ERROR_INVALID_VALUE
                                                               : passed_on;
}

// The driver refuses `SYNC_MEMOPS` for virtual memory, but has the same flag for a whole context.
CUresult set_attribute(const void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const CUresult status =
      Hook("cuPointerSetAttribute").original(value, attribute, never_reused(address));
  if (status != CUDA_ERROR_NOT_SUPPORTED || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
    return status;
  const std::optional<RawRecord> block = block_around(address);
  const std::optional<PlainRange> opened = opened_range_around(address);
  if (!block && !opened) return status;
  const bool is_on = *static_cast<const unsigned char*>(value) != 0;
  if (is_on) {
    forbid_barriers();  // The attribute is for memory that a network card writes.
    const ContextGuard guard(block ? Epoch::current(block->device()).context() : opened->context);
    unsigned flags = 0;
    check(driver.cuCtxGetFlags(&flags), "reading a context's flags");
    if ((flags & CU_CTX_SYNC_MEMOPS) == 0) {
      check(driver.cuCtxSetFlags(flags | CU_CTX_SYNC_MEMOPS), "setting a context's flags");
    }
  }
  if (block) set_raw_flag(block->pointer, &RawRecord::syncs_memops, is_on);
  if (block && is_on) keep_in_place(block->pointer, block->bytes);  // It comes before RDMA.
  return CUDA_SUCCESS;
}

CUresult get_handle_for_range(void* handle, CUdeviceptr address, std::size_t bytes,
                              CUmemRangeHandleType type, unsigned long long flags) {
  if (pool_at(address) != nullptr) forbid_barriers();
  keep_in_place(reinterpret_cast<void*>(address), bytes);
  return Hook("cuMemGetHandleForAddressRange")
      .original(handle, never_reused(address), bytes, type, flags);
}

CUresult get_memory_info(std::size_t* free_bytes, std::size_t* total_bytes) {
  ServedGpu* gpu = current_gpu();
  if (gpu == nullptr || free_bytes == nullptr) return passed_on;
  const std::shared_ptr<Allocator> standard = gpu->binding()->allocator;
  const auto paused = pause_watching(gpu->device());  // No memory is on its way back.
  const CUresult status = Hook("cuMemGetInfo_v2").original(free_bytes, total_bytes);
  if (status != CUDA_SUCCESS) return status;
  for (const auto& allocator : all_allocators()) {
    if (allocator->device() == gpu->device() && allocator != standard) {
      *free_bytes += AllocatorCore::of(*allocator).strategy.idle_bytes();
    }
  }
  AllocatorCore& core = AllocatorCore::of(*standard);
  *free_bytes = std::min(*free_bytes, core.reserved.room()) +
                gpu->surplus.report_free(core.strategy.idle_bytes(), *gpu);
  return CUDA_SUCCESS;
}

}  // namespace

CUdeviceptr never_reused(CUdeviceptr address) { return unless_freed(address, Reuse::never); }

std::optional<RawRecord> block_around(CUdeviceptr address) {
  if (DriverBlocks::look_up(address, Reuse::unchanged) == State::live || pool_at(address)) {
    std::optional<RawRecord> block = find_raw_record_around(address);
    const BlockTable* records = block ? &blocks_of(*block->binding->allocator) : nullptr;
    if (records != nullptr && records->may_have(block->pointer)) {
      const std::size_t capacity = records->find(block->pointer).value_or(BlockRecord{}).capacity;
      block->bytes = std::max(block->bytes, capacity);
    }
    return block;
  }
  // On another strategy too, `check` puts a guard before a `cudaMalloc` block.
  const auto has_checker = [](const auto& each) {
    return AllocatorCore::of(*each).debug.checker.has_value();
  };
  if (forked || std::ranges::none_of(all_allocators(), has_checker)) return std::nullopt;
  std::optional<RawRecord> block = find_raw_record_around(address);
  return block && block->origin == RawOrigin::plain ? block : std::nullopt;
}

CUresult refuse_free(CUdeviceptr address) {
  if (DriverBlocks::look_up(address, Reuse::unchanged) == State::foreign &&
      pool_at(address) == nullptr) {
    return passed_on;
  }
  if (ServedGpu* gpu = current_gpu()) {
    const auto& checker = AllocatorCore::of(*gpu->binding()->allocator).debug.checker;
    if (checker) checker->reject_free(reinterpret_cast<void*>(address), 0);
  }
  return CUDA_ERROR_INVALID_VALUE;
}

void serve_pointers(ServedCalls& calls) {
  serve<get_attribute>(calls, "cuPointerGetAttribute");
  serve<get_attributes>(calls, "cuPointerGetAttributes");
  serve<set_attribute>(calls, "cuPointerSetAttribute");
  serve<get_address_range>(calls, "cuMemGetAddressRange_v2");
  serve<get_handle_for_range>(calls, "cuMemGetHandleForAddressRange");
  serve<retain_chunk>(calls, "cuMemRetainAllocationHandle");
  serve<get_memory_info>(calls, "cuMemGetInfo_v2");
}

}  // namespace quarry::detail::served
