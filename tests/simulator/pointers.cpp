#include "simulator/pointers.hpp"

#include <sys/mman.h>

#include <map>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

struct Pinned {
  std::size_t size;
  Gpu* gpu;
  std::uint64_t context_id;
};

/// What a reset has taken is made to fault, so that a later use cannot pass unseen.
std::map<CUdeviceptr, Pinned>& pinned_ranges() {
  static auto* const ranges = new std::map<CUdeviceptr, Pinned>;  // Outlives the exit handlers.
  std::erase_if(*ranges, [](const auto& entry) {
    const auto& [address, range] = entry;
    if (range.gpu->context_id == range.context_id) return false;
    mprotect(reinterpret_cast<void*>(address), range.size, PROT_NONE);
    return true;
  });
  return *ranges;
}

}  // namespace

void host_allocate(void** pointer, std::size_t size, unsigned /*flags*/) {
  Gpu& gpu = current_gpu();
  forbid_during_capture();
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY);
  pinned_ranges()[reinterpret_cast<CUdeviceptr>(memory)] = {size, &gpu, gpu.context_id};
  *pointer = memory;
}

void host_free(void* pointer) {
  current_gpu();
  forbid_during_capture();
  const auto range = pinned_ranges().extract(reinterpret_cast<CUdeviceptr>(pointer));
  if (range.empty()) reject(CUDA_ERROR_INVALID_VALUE, "free of memory that is not pinned");
  wait_for(*range.mapped().gpu);
  munmap(pointer, range.mapped().size);
}

bool is_pinned(CUdeviceptr address) {
  const auto& ranges = pinned_ranges();
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return false;
  const auto& [start, range] = *--after;
  return address - start < range.size;
}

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
        result = is_pinned(address) ? CU_MEMORYTYPE_HOST : 0;
        if (owner != nullptr) result = CU_MEMORYTYPE_DEVICE;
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
