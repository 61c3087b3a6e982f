#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include <quarry/context.hpp>
#include <quarry/error.hpp>

namespace quarry::detail {

/// Like `cudaMalloc`: the block is ready on every stream on return.
[[nodiscard]] QUARRY_API void* allocate_for_every_stream(Allocator& allocator, std::size_t bytes,
                                                         std::size_t alignment);

/// Like `cudaFree`: it waits for all the device's work. If `stream` is being captured, the block
/// also stays with that graph.
QUARRY_API void deallocate_from_every_stream(Allocator& allocator, void* pointer, std::size_t bytes,
                                             const Stream& stream) noexcept;

/// A GPU context's stream and present allocator, so that an adaptor frees to the same allocator.
struct GpuSource {
  /// `user` names the adaptor, in the error for the host device.
  GpuSource(const Context& context, const char* user)
      : allocator(context.allocator()), stream(context.stream()) {
    if (context.device().is_host()) {
      throw InvalidArgument(std::string(user) +
                            " needs a context of a GPU, not of the host device");
    }
  }

  // Copies only: a move would leave `allocator` null, and containers use moved-from allocators.
  GpuSource(const GpuSource&) noexcept = default;
  GpuSource& operator=(const GpuSource&) noexcept = default;

  friend bool operator==(const GpuSource&, const GpuSource&) noexcept = default;

  std::shared_ptr<Allocator> allocator;
  Stream stream;
};

}  // namespace quarry::detail
