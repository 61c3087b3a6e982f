#pragma once

#include <cuda.h>

// What kind of memory an address is. These follow the rules of model.hpp.
namespace quarry::sim {

void pointer_get_attributes(unsigned count, const CUpointer_attribute* attributes, void** results,
                            CUdeviceptr address);

}  // namespace quarry::sim
