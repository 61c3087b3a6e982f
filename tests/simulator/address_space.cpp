#include "simulator/address_space.hpp"

#include <iterator>

#include "simulator/call.hpp"

namespace quarry::sim {

CUdeviceptr AddressSpace::take(std::size_t size, std::size_t alignment) {
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    const auto [begin, end] = *gap;
    const CUdeviceptr address = round_up(begin, alignment);
    if (address >= end || size > end - address) continue;
    gaps_.erase(gap);
    if (begin < address) gaps_[begin] = address;
    if (address + size < end) gaps_[address + size] = end;
    return address;
  }
  fail(CUDA_ERROR_OUT_OF_MEMORY);
}

void AddressSpace::give_back(CUdeviceptr address, std::size_t size) {
  CUdeviceptr end = address + size;
  if (const auto after = gaps_.extract(end)) end = after.mapped();
  const auto next = gaps_.lower_bound(address);
  if (next != gaps_.begin() && std::prev(next)->second == address) address = std::prev(next)->first;
  gaps_[address] = end;
}

}  // namespace quarry::sim
