#include "simulator/pointers.hpp"

#include "simulator/model.hpp"

namespace quarry::sim {

// Memory that CUDA does not know is no error: its attributes are zero.
void pointer_get_attributes(unsigned count, const CUpointer_attribute* attributes, void** results,
                            CUdeviceptr address) {
  const Gpu* owner = nullptr;
  if (auto after = machine().mappings.upper_bound(address); after != machine().mappings.begin()) {
    const auto& [start, mapping] = *--after;
    if (address - start < mapping.size()) owner = &mapping.storage->charge.gpu();
  }
  for (unsigned i = 0; i < count; ++i) {
    int& result = *static_cast<int*>(results[i]);
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        result = owner != nullptr ? CU_MEMORYTYPE_DEVICE : 0;
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        result = owner != nullptr ? owner->ordinal : CU_DEVICE_INVALID;
        break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        result = 0;
        break;
      default:
        reject(CUDA_ERROR_INVALID_VALUE, "this attribute of a pointer is not simulated");
    }
  }
}

}  // namespace quarry::sim
