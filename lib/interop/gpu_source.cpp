#include <quarry/detail/alignment.hpp>
#include <quarry/detail/gpu_source.hpp>

#include "requests/allocator_core.hpp"
#include "support/log.hpp"

namespace quarry::detail {

void* allocate_for_every_stream(Allocator& allocator, std::size_t bytes, std::size_t alignment) {
  return AllocatorCore::of(allocator).requests.allocate_for_every_stream(
      bytes, alignment_like_cuda_malloc(allocator.device(), alignment));
}

void deallocate_from_every_stream(Allocator& allocator, void* pointer, std::size_t bytes,
                                  const Stream& stream) noexcept {
  if (pointer == nullptr) return;
  AllocatorCore& core = AllocatorCore::of(allocator);
  if (core.strategy.epoch().alive()) {
    attempt("leave a block to a graph", [&] {
      if (stream.capturing()) core.requests.use_on(pointer, stream);
    });
  }
  core.requests.deallocate_from_every_stream({pointer, bytes}, DeviceWait::now);
}

}  // namespace quarry::detail
