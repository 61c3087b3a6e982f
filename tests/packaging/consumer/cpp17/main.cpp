// A user's program in C++17, which has only the allocator layer. It prints "45 caught".

#include <cuda_runtime_api.h>

#include <iostream>

#include <quarry/allocator.hpp>
#include <quarry/device.hpp>
#include <quarry/error.hpp>
#include <quarry/event.hpp>
#include <quarry/raw.hpp>
#include <quarry/strategy.hpp>
#include <quarry/stream.hpp>

#ifdef MUST_BE_CPP17
static_assert(__cplusplus == 201703L, "linking to Quarry has changed the standard");
#endif

int main() {
  int version = 0;  // A call of its own shows which copy of the runtime the program has.
  if (cudaRuntimeGetVersion(&version) != cudaSuccess) return 1;
  const quarry::Device host = quarry::Device::host();
  const quarry::Stream stream = quarry::Stream::create(host);
  const auto allocator = quarry::make_allocator(host, "pool:limit=1GiB");
  void* const block = allocator->allocate(45, stream);
  std::cout << allocator->stats().live_bytes;
  allocator->deallocate(block, 45, stream);
  if (!quarry::free_raw(quarry::allocate_raw(host, 100))) return 1;
  try {
    (void)quarry::make_allocator(host, "puddle");
  } catch (const quarry::InvalidArgument&) {
    std::cout << " caught\n";
  }
}
