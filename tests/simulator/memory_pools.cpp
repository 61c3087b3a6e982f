#include <algorithm>
#include <memory>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

/// A pool takes memory from the device in steps of this size.
constexpr std::size_t growth = std::size_t{32} << 20;

void shrink(MemoryPool& pool, std::size_t keep) {
  if (keep >= pool.reserved.bytes()) return;
  std::size_t in_use = pool.used;
  for (const auto& [free, size] : pool.unseen_frees) {
    const auto is_its = [&](const auto& each) { return each.second.id == free.stream; };
    const bool is_stream_gone = std::ranges::none_of(machine().streams, is_its) &&
                                std::ranges::none_of(machine().default_streams, is_its);
    if (!is_stream_gone || !machine().schedule.done(free)) in_use += size;
  }
  const std::size_t needed = round_up(std::max(keep, in_use), growth);
  pool.reserved.resize(std::min(pool.reserved.bytes(), needed));
}

CUmemoryPool add_pool(Gpu& gpu) {
  if (!gpu.has_memory_pools()) fail(CUDA_ERROR_NOT_SUPPORTED);
  return machine().memory_pools.add(std::make_shared<MemoryPool>(gpu));
}

/// Queues an allocation or a free. Either counts as a write, so every use must come between them.
void mark(Stream& stream, CUdeviceptr address, Work work) {
  work.accesses = {{address, allocation_at(address).size(), true, true}};
  submit(stream, std::move(work));
}

}  // namespace

void release_above_thresholds(std::optional<std::uint64_t> stream) {
  for (const auto& [handle, pool] : machine().memory_pools) {
    std::erase_if(pool->unseen_frees, [&](const auto& free) {
      return machine().schedule.done(free.first) &&
             stream.value_or(free.first.stream) == free.first.stream;
    });
    shrink(*pool, pool->release_threshold);
  }
}

void pool_create(CUmemoryPool* handle, const CUmemPoolProps* properties) {
  if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
      properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    reject(CUDA_ERROR_INVALID_VALUE, "only pools of pinned device memory are simulated");
  }
  forbid_during_capture();
  *handle = add_pool(gpu_at(properties->location.id));
  if (properties->maxSize != 0) machine().memory_pools.at(*handle)->max_bytes = properties->maxSize;
}

// Its memory is released once its last allocation is freed.
void pool_destroy(CUmemoryPool handle) {
  forbid_during_capture();
  for (const auto& [free, size] : machine().memory_pools.at(handle)->unseen_frees) {
    if (!machine().schedule.done(free)) report("a pending free can crash the driver from now on");
  }
  machine().memory_pools.remove(handle);
}

void pool_get_default(CUmemoryPool* handle, CUdevice device) {
  Gpu& gpu = gpu_at(device);
  if (gpu.default_pool == nullptr) gpu.default_pool = add_pool(gpu);
  *handle = gpu.default_pool;
}

void pool_get_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  forbid_during_capture();
  const MemoryPool& pool = *machine().memory_pools.at(handle);
  if (pool.reuse_rules.contains(attribute)) {
    *static_cast<int*>(value) = pool.reuse_rules.at(attribute);
    return;
  }
  const std::map<CUmemPool_attribute, cuuint64_t> attributes{
      {CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, pool.release_threshold},
      {CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, pool.reserved.bytes()},
      {CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, pool.peak_reserved},
      {CU_MEMPOOL_ATTR_USED_MEM_CURRENT, pool.used},
      {CU_MEMPOOL_ATTR_USED_MEM_HIGH, pool.peak_used},
  };
  if (!attributes.contains(attribute)) {
    reject(CUDA_ERROR_INVALID_VALUE, "this attribute is not simulated");
  }
  *static_cast<cuuint64_t*>(value) = attributes.at(attribute);
}

void pool_set_attribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  forbid_during_capture();
  MemoryPool& pool = *machine().memory_pools.at(handle);
  if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
    pool.release_threshold = *static_cast<const cuuint64_t*>(value);
  } else if (pool.reuse_rules.contains(attribute)) {
    pool.reuse_rules.at(attribute) = *static_cast<const int*>(value);
  } else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) {
    pool.peak_reserved = pool.reserved.bytes();
  } else if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) {
    pool.peak_used = pool.used;
  } else {
    reject(CUDA_ERROR_INVALID_VALUE, "this attribute is read-only or not simulated");
  }
}

void pool_set_access(CUmemoryPool handle, const CUmemAccessDesc* grants, std::size_t count) {
  MemoryPool& pool = *machine().memory_pools.at(handle);
  apply_grants(pool.open_to, pool.reserved.gpu(), {grants, count});
}

void pool_trim(CUmemoryPool handle, std::size_t keep) {
  forbid_during_capture();
  shrink(*machine().memory_pools.at(handle), keep);
}

// Memory whose free is still pending is reused at once, as the driver can insert the wait itself.
void pool_allocate(CUdeviceptr* address, std::size_t size, CUmemoryPool handle,
                   CUstream stream_handle) {
  const auto& pool = machine().memory_pools.at(handle);
  Stream& stream = use_stream(stream_handle);
  if (stream.position.capture) reject(CUDA_ERROR_NOT_SUPPORTED, "graph memory is not simulated");
  forbid_during_capture();
  *address = 0;
  if (size == 0) return;
  if (size > device_bytes) fail(CUDA_ERROR_OUT_OF_MEMORY);
  const std::size_t needed = round_up(pool->used + size, growth);
  if (needed > round_up(pool->max_bytes, growth)) fail(CUDA_ERROR_OUT_OF_MEMORY);
  // A request that fails leaves the pool with all that it could get.
  const std::size_t most =
      pool->reserved.bytes() + pool->reserved.gpu().free_bytes() / growth * growth;
  pool->reserved.resize(std::clamp(needed, pool->reserved.bytes(), most));
  if (needed > most) fail(CUDA_ERROR_OUT_OF_MEMORY);
  pool->used += size;
  pool->peak_used = std::max(pool->peak_used, pool->used);
  pool->peak_reserved = std::max(pool->peak_reserved, pool->reserved.bytes());
  *address = add_allocation(
      {Mapping::Origin::memory_pool, std::make_shared<Storage>(pool->reserved.gpu(), size), pool});
  mark(stream, *address, {});
}

void default_pool_allocate(CUdeviceptr* address, std::size_t size, CUstream stream_handle) {
  CUmemoryPool pool = nullptr;
  pool_get_default(&pool, find_stream(stream_handle).gpu->ordinal);
  pool_allocate(address, size, pool, stream_handle);
}

void free_async(CUdeviceptr address, CUstream stream_handle) {
  Stream& stream = use_stream(stream_handle);
  if (address == 0) return;
  if (stream.position.capture) {
    reject(CUDA_ERROR_INVALID_VALUE, "a captured free takes only the graph's own memory");
  }
  forbid_during_capture();
  const Mapping& mapping = allocation_at(address);
  mark(stream, address, {});
  if (mapping.pool) {
    mapping.pool->used -= mapping.size();
    mapping.pool->unseen_frees.emplace_back(
        WorkId{stream.id, stream.position.clock.latest[stream.id]}, mapping.size());
  }
  mapping.storage->uses.clear();  // All of them have just been checked against the free.
  remove_allocation(address);
}

}  // namespace quarry::sim
