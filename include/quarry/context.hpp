#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <ranges>
#include <string_view>
#include <vector>

#include <quarry/allocator.hpp>
#include <quarry/buffer.hpp>
#include <quarry/detail/export.hpp>
#include <quarry/detail/factories.hpp>
#include <quarry/device.hpp>
#include <quarry/element.hpp>
#include <quarry/error.hpp>
#include <quarry/stream.hpp>

#ifdef __CUDACC__
#include <quarry/detail/elementwise.hpp>
#endif

namespace quarry {

/// A random factory's seed. Without one, the context's own reproducible sequence supplies it.
using Seed = std::optional<std::uint64_t>;

/// A device, a stream and an allocator: the place where buffers are made.
///
/// Copies share all three. Every method is thread-safe. The factories, from `allocate` on, are
/// ordered on the stream and work while it is being captured into a graph. Only those that read
/// host memory may wait for the device. Bad input throws `InvalidArgument` and changes nothing.
class QUARRY_API Context {
 public:
  /// A context with a new stream and the device's default allocator. Throws, and says why, if there
  /// is no such device.
  [[nodiscard]] static Context create(Device device);

  /// A context on the caller's stream. A bare `cudaStream_t` must outlive the context and its
  /// buffers.
  [[nodiscard]] static Context create(Device device, StreamRef stream);

  /// The process's one standard context of `device`, on the legacy default stream.
  [[nodiscard]] static Context for_device(Device device);

  /// The process's one standard context of the host device.
  [[nodiscard]] static Context host() { return for_device(Device::host()); }

  /// The device that holds the buffers.
  [[nodiscard]] Device device() const noexcept { return stream().device(); }

  /// The stream on which factories and frees are ordered.
  [[nodiscard]] const Stream& stream() const noexcept;

  /// Blocks until the work queued on the stream has finished.
  void synchronize() const { stream().synchronize(); }

  /// The allocator that new buffers come from.
  [[nodiscard]] std::shared_ptr<Allocator> allocator() const;

  /// Takes new buffers from `allocator`. Existing ones go back to the allocator that made them.
  void set_allocator(std::shared_ptr<Allocator> allocator) const;

  /// Takes new buffers from a new allocator made from `spec`, such as "pool:limit=8GiB".
  void set_allocator(std::string_view spec) const;

  /// `count` uninitialised elements, aligned to `alignment` or to 256 bytes, whichever is more.
  template <class T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count, std::size_t alignment = alignof(T)) const {
    if (alignof(T) > default_alignment && alignment < alignof(T)) alignment = alignof(T);
    return {allocate_block(count, sizeof(T), alignment), count};
  }

  /// A copy of a range in host memory, which is free to change on return. Its elements are
  /// converted to `T`, if that is given.
  template <class T = void, std::ranges::input_range Range>
  [[nodiscard]] Buffer<detail::Uploaded<T, Range>> upload(Range&& values) const;

  /// A copy of the `count` elements at `values`, which are free to change on return.
  template <Copyable T>
  [[nodiscard]] Buffer<T> upload(const T* values, std::size_t count) const;

  /// A buffer of the listed values.
  template <Copyable T>
  [[nodiscard]] Buffer<T> upload(std::initializer_list<T> values) const {
    return upload(values.begin(), values.size());
  }

  /// `count` copies of `value`.
  template <Copyable T>
  [[nodiscard]] Buffer<T> fill(std::size_t count, const T& value) const;

  /// Element i is `first + i * step`: exact modulo 2^bits for integers, rounded once for reals.
  template <Number T>
  [[nodiscard]] Buffer<T> ascending(std::size_t count, T first = T(0), T step = T(1)) const;

  /// Uniform values: integers in [min, max], reals in [min, max). An element depends only on the
  /// seed and its index, and has the same bits on every device.
  template <Number T>
  [[nodiscard]] Buffer<T> random(std::size_t count, T min, T max, Seed seed = {}) const;

  /// Normally distributed values. Those of a GPU and of the host differ in their last digits.
  template <Real T>
  [[nodiscard]] Buffer<T> normal(std::size_t count, T mean, T stddev, Seed seed = {}) const;

  /// Values distributed as those of `random` would be after a sort. They depend only on the seed
  /// and the count, and have the same bits on every device.
  template <Number T>
  [[nodiscard]] Buffer<T> sorted_random(std::size_t count, T min, T max, Seed seed = {}) const;

  /// Element i is `function(i)`, worked out on the device, once each and in any order. `function`
  /// is `__host__ __device__` and callable when `const`. This one factory needs nvcc.
  template <Copyable T, class Function>
  [[nodiscard]] Buffer<T> generate(std::size_t count, const Function& function) const;

  /// Calls `function(0)`, `function(1)` and so on in order on this thread, and uploads the results.
  template <Copyable T, class Function>
  [[nodiscard]] Buffer<T> generate_on_host(std::size_t count, Function&& function) const;

  /// Whether both are copies of one context.
  friend bool operator==(const Context&, const Context&) noexcept = default;

 private:
  class State;

  explicit Context(std::shared_ptr<State> state) noexcept : state_(std::move(state)) {}

  [[nodiscard]] detail::Block allocate_block(std::size_t count, std::size_t element_bytes,
                                             std::size_t alignment) const;

  /// The next seed of this context's own sequence, which is the same in every run.
  [[nodiscard]] std::uint64_t next_seed() const noexcept;

  [[nodiscard]] std::uint64_t resolve(Seed seed) const noexcept {
    return seed ? *seed : next_seed();
  }

  std::shared_ptr<State> state_;
};

template <class T, std::ranges::input_range Range>
Buffer<detail::Uploaded<T, Range>> Context::upload(Range&& values) const {
  using Element = detail::Uploaded<T, Range>;
  if constexpr (detail::ArrayOf<Range, Element>) {
    return upload<Element>(std::ranges::data(values), std::ranges::size(values));
  } else {
    std::vector<Element> gathered;
    for (auto&& value : values) gathered.push_back(static_cast<Element>(value));
    return generate_on_host<Element>(gathered.size(), [&](std::size_t i) { return gathered[i]; });
  }
}

template <Copyable T>
Buffer<T> Context::upload(const T* values, std::size_t count) const {
  if (values == nullptr && count > 0) throw InvalidArgument("cannot upload from a null pointer");
  Buffer<T> buffer = allocate<T>(count);
  detail::transfer(buffer.region(), detail::Region::flat(values, buffer.size_bytes()), stream(),
                   detail::Until::source_is_free);
  return buffer;
}

template <Copyable T>
Buffer<T> Context::fill(std::size_t count, const T& value) const {
  Buffer<T> buffer = allocate<T>(count);
  detail::write_copies(buffer.region(), std::addressof(value), sizeof(T), stream());
  return buffer;
}

template <Number T>
Buffer<T> Context::ascending(std::size_t count, T first, T step) const {
  detail::check_progression({first, step});
  Buffer<T> buffer = allocate<T>(count);
  detail::write_ascending(buffer.region(), {first, step}, stream());
  return buffer;
}

template <Number T>
Buffer<T> Context::random(std::size_t count, T min, T max, Seed seed) const {
  detail::check_bounds({min, max});
  Buffer<T> buffer = allocate<T>(count);
  detail::write_random(buffer.region(), {min, max}, resolve(seed), stream());
  return buffer;
}

template <Real T>
Buffer<T> Context::normal(std::size_t count, T mean, T stddev, Seed seed) const {
  detail::check_moments({mean, stddev});
  Buffer<T> buffer = allocate<T>(count);
  detail::write_normal(buffer.region(), {mean, stddev}, resolve(seed), stream());
  return buffer;
}

template <Number T>
Buffer<T> Context::sorted_random(std::size_t count, T min, T max, Seed seed) const {
  detail::check_bounds({min, max});
  Buffer<T> buffer = allocate<T>(count);
  detail::write_sorted_random(buffer.region(), {min, max}, resolve(seed), stream());
  return buffer;
}

template <Copyable T, class Function>
Buffer<T> Context::generate(std::size_t count, [[maybe_unused]] const Function& function) const {
  Buffer<T> buffer = allocate<T>(count);
#ifdef __CUDACC__
  detail::write_elements<T>(buffer.region(), function, stream());
#else
  static_assert(sizeof(Function) == 0, "generate needs nvcc; generate_on_host does not");
#endif
  return buffer;
}

template <Copyable T, class Function>
Buffer<T> Context::generate_on_host(std::size_t count, Function&& function) const {
  Buffer<T> buffer = allocate<T>(count);
  const detail::HostArray<T> values(count);
  for (std::size_t i = 0; i < count; ++i) ::new (values.begin() + i) T(static_cast<T>(function(i)));
  detail::transfer(buffer.region(), values.region(), stream(), detail::Until::source_is_free);
  return buffer;
}

}  // namespace quarry
