#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <cuda/memory_resource>
#include <cuda/version>

#include <cstddef>

#include <quarry/context.hpp>
#include <quarry/detail/gpu_source.hpp>

#if CCCL_VERSION < 3001000 && !defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#error "CCCL 3.0 has memory resources only with -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE"
#endif

namespace quarry {

/// A CCCL memory resource over the allocator that a context had when the resource was made. It
/// satisfies both `cuda::mr::async_resource` of CCCL 3.0 and `cuda::mr::resource` of later ones.
class CcclResource {
 public:
  /// Throws `InvalidArgument` for the host device.
  explicit CcclResource(const Context& context) : source_(context, "a CCCL memory resource") {}

  /// Memory for work queued on `stream` from now on.
  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment) const {
    return source_.allocator->allocate(bytes, to_stream_ref(stream), alignment);
  }

  /// Frees a block once the work queued on `stream` so far is done with it.
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    source_.allocator->deallocate(pointer, bytes, to_stream_ref(stream), alignment);
  }

  /// Memory that is ready on every stream.
  [[nodiscard]] void* allocate_sync(std::size_t bytes,
                                    std::size_t alignment = default_alignment) const {
    return detail::allocate_for_every_stream(*source_.allocator, bytes, alignment);
  }

  /// Frees a block after a wait for all the device's work, as `cudaFree` does.
  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t /*alignment*/ = default_alignment) const noexcept {
    detail::deallocate_from_every_stream(*source_.allocator, pointer, bytes, source_.stream);
  }

  /// \{
  /// CCCL 3.0's spelling of one of the four methods above.
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment,
                                     cuda::stream_ref stream) const {
    return allocate(stream, bytes, alignment);
  }

  void deallocate_async(void* pointer, std::size_t bytes, std::size_t alignment,
                        cuda::stream_ref stream) const noexcept {
    deallocate(stream, pointer, bytes, alignment);
  }

  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return allocate_sync(bytes, alignment);
  }

  void deallocate(void* pointer, std::size_t bytes,
                  std::size_t alignment = default_alignment) const noexcept {
    deallocate_sync(pointer, bytes, alignment);
  }
  /// \}

  /// Whether each can free the other's memory.
  friend bool operator==(const CcclResource&, const CcclResource&) noexcept = default;

  /// Says that kernels can reach the memory.
  friend constexpr void get_property(const CcclResource& /*resource*/,
                                     cuda::mr::device_accessible /*property*/) noexcept {}

 private:
  /// Prefers the context's `Stream` to its bare handle, because a free on that needs no event.
  [[nodiscard]] StreamRef to_stream_ref(cuda::stream_ref stream) const noexcept {
    const StreamRef bare = stream.get();
    return bare.get() == source_.stream.get() ? StreamRef(source_.stream) : bare;
  }

  detail::GpuSource source_;
};

}  // namespace quarry

#endif
