#pragma once

#include <cuda.h>

#include <cstddef>
#include <map>

namespace quarry::sim {

constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return (value + step - 1) / step * step;
}

/// Hands out device addresses, lowest first, so that a freed one soon comes back.
///
/// They lie where Linux and the sanitizers put none of a program's own memory, which is how a copy
/// tells its direction.
class AddressSpace {
 public:
  static constexpr CUdeviceptr first = 0x2000'0000'0000;
  static constexpr CUdeviceptr limit = 0x5000'0000'0000;

  static constexpr bool contains(CUdeviceptr address) {
    return address >= first && address < limit;
  }

  /// Fails the call if there is no room.
  CUdeviceptr take(std::size_t size, std::size_t alignment);
  void give_back(CUdeviceptr address, std::size_t size);

 private:
  std::map<CUdeviceptr, CUdeviceptr> gaps_{{first, limit}};  // From begin to end.
};

}  // namespace quarry::sim
