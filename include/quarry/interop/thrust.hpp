#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <thrust/device_ptr.h>
#include <thrust/device_vector.h>
#include <thrust/system/cuda/execution_policy.h>

#include <cstddef>
#include <type_traits>

#include <quarry/context.hpp>
#include <quarry/detail/gpu_source.hpp>

namespace quarry {

/// The allocator of a `thrust::device_vector`. It keeps using the allocator that its context had
/// when it was made.
///
/// As with Thrust's own, new memory is ready on every stream, and a free waits for the device.
template <class T>
class ThrustAllocator {
 public:
  /// \{
  /// A type that containers require of an allocator.
  using value_type = T;
  using pointer = thrust::device_ptr<T>;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  /// \}

  /// Allocates from the current GPU's standard context.
  ThrustAllocator() : ThrustAllocator(Context::for_device(Device::current())) {}

  /// Allocates from `context`. Throws `InvalidArgument` for the host device.
  ThrustAllocator(const Context& context)  // NOLINT(*-explicit-*)
      : source_(context, "Thrust") {}

  /// The same allocator, for another type.
  template <class U>
  ThrustAllocator(const ThrustAllocator<U>& other) noexcept  // NOLINT(*-explicit-*)
      : source_(other.source_) {}

  /// Memory for `count` elements.
  [[nodiscard]] pointer allocate(std::size_t count) const {
    return pointer(static_cast<T*>(detail::allocate_for_every_stream(
        *source_.allocator, detail::checked_bytes(count, sizeof(T)), alignof(T))));
  }

  /// Frees what `allocate(count)` returned.
  void deallocate(pointer memory, std::size_t count) const noexcept {
    detail::deallocate_from_every_stream(*source_.allocator, memory.get(), count * sizeof(T),
                                         source_.stream);
  }

  /// Whether each can free the other's memory.
  friend bool operator==(const ThrustAllocator&, const ThrustAllocator&) noexcept = default;

 private:
  template <class>
  friend class ThrustAllocator;

  detail::GpuSource source_;
};

/// A `thrust::device_vector` whose last constructor argument may be a context.
template <class T>
using ThrustVector = thrust::device_vector<T, ThrustAllocator<T>>;

namespace detail {

/// An algorithm's temporaries, which only the context's stream touches.
struct ThrustTemporaries {
  using value_type = char;

  [[nodiscard]] char* allocate(std::size_t bytes) const {
    return static_cast<char*>(source.allocator->allocate(bytes, source.stream));
  }

  void deallocate(char* memory, std::size_t bytes) const noexcept {
    source.allocator->deallocate(memory, bytes, source.stream);
  }

  GpuSource source;
};

}  // namespace detail

/// An execution policy that runs an algorithm on the context's stream, with temporaries from its
/// allocator. As with `thrust::cuda::par`, the algorithm waits for its work, and the context's GPU
/// must be the current one. Throws `InvalidArgument` for the host device.
[[nodiscard]] inline auto thrust_policy(const Context& context) {
  return thrust::cuda::par(detail::ThrustTemporaries{{context, "Thrust"}}).on(context.stream());
}

/// The same, but as with `thrust::cuda::par_nosync`, an algorithm waits only to return a result.
[[nodiscard]] inline auto thrust_policy_nosync(const Context& context) {
  return thrust::cuda::par_nosync(detail::ThrustTemporaries{{context, "Thrust"}})
      .on(context.stream());
}

}  // namespace quarry

#endif
