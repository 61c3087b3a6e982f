#pragma once

#include <cuda.h>

#include <cstddef>

// Pinned memory, and what kind of memory an address is. These follow the rules of model.hpp.
namespace quarry::sim {

void host_allocate(void** pointer, std::size_t size, unsigned flags);
void host_free(void* pointer);

/// Whether `address` is in memory from `host_allocate` that no reset has taken since.
bool is_pinned(CUdeviceptr address);

void pointer_get_attributes(unsigned count, const CUpointer_attribute* attributes, void** results,
                            CUdeviceptr address);

}  // namespace quarry::sim
