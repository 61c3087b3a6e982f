#include <memory>
#include <utility>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

constexpr std::size_t alignment = 512;

/// Leaves a gap after each allocation, so that an overrun meets unmapped memory.
constexpr std::size_t size_with_gap(std::size_t size) { return round_up(size + 1, alignment); }

}  // namespace

void UsedMemory::resize(std::size_t bytes) {
  if (bytes > bytes_ + gpu_->free_bytes()) fail(CUDA_ERROR_OUT_OF_MEMORY);
  gpu_->used_bytes = gpu_->used_bytes - bytes_ + bytes;
  bytes_ = bytes;
}

CUdeviceptr add_allocation(Mapping mapping) {
  const CUdeviceptr address = machine().addresses.take(size_with_gap(mapping.size()), alignment);
  machine().mappings.emplace(address, std::move(mapping));
  return address;
}

Mapping& allocation_at(CUdeviceptr address) {
  const auto found = machine().mappings.find(address);
  if (found == machine().mappings.end() ||
      found->second.origin == Mapping::Origin::virtual_memory) {
    reject(CUDA_ERROR_INVALID_VALUE, "free of a pointer that is not a live allocation");
  }
  return found->second;
}

void remove_allocation(CUdeviceptr address) {
  const Mapping& mapping = allocation_at(address);
  if (!mapping.storage->on_host)
    machine().addresses.give_back(address, size_with_gap(mapping.size()));
  remove_mapping(address);
}

void memory_allocate(CUdeviceptr* address, std::size_t size) {
  Gpu& gpu = current_gpu();
  forbid_during_capture();
  *address = 0;
  if (size == 0) return;
  if (size > device_bytes) fail(CUDA_ERROR_OUT_OF_MEMORY);
  auto storage = std::make_shared<Storage>(gpu, size);
  storage->memory.resize(round_up(size, alignment));
  *address = add_allocation({Mapping::Origin::malloc, std::move(storage)});
}

// It waits for the device, unless the memory is from a pool.
void memory_free(CUdeviceptr address) {
  current_gpu();
  if (address == 0) return;
  forbid_during_capture();
  const Mapping& mapping = allocation_at(address);
  if (mapping.pool) {
    mapping.pool->used -= mapping.size();
  } else if (!machine().frees_return_early) {
    wait_for(check_usable(mapping.storage->memory.gpu()));
  }
  remove_allocation(address);
}

void memory_get_info(std::size_t* free, std::size_t* total) {
  *free = current_gpu().free_bytes();
  *free -= std::min(*free, current_gpu().evictable_bytes);
  *total = device_bytes;
}

}  // namespace quarry::sim
