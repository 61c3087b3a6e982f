#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <ranges>
#include <string_view>
#include <type_traits>

#include <quarry/allocator.hpp>
#include <quarry/batch.hpp>
#include <quarry/buffer.hpp>
#include <quarry/detail/alignment.hpp>
#include <quarry/detail/export.hpp>
#include <quarry/device.hpp>
#include <quarry/element.hpp>
#include <quarry/layout.hpp>
#include <quarry/pitched_buffer.hpp>
#include <quarry/stream.hpp>
#include <quarry/view.hpp>

namespace quarry {

/// A random factory's seed. Without one, the context's own sequence supplies it. Each context gets
/// the process's next sequence when it first draws. So contexts differ, as do forked children and
/// the ranks of a job, and all are the same in every run.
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

  /// Restarts the sequence that supplies the seeds of random factories that are given none. It is
  /// then the same on every rank, and in forked children.
  void set_seed(std::uint64_t seed) const noexcept;

  /// `count` uninitialised elements, aligned to `alignment` or to 256 bytes, whichever is more.
  template <class T>
  [[nodiscard]] Buffer<T> allocate(std::size_t count, std::size_t alignment = alignof(T)) const {
    if (alignof(T) > default_alignment && alignment < alignof(T)) alignment = alignof(T);
    return {allocate_block(count, sizeof(T), alignment), count, alignment};
  }

  /// `count` uninitialised elements that `share` can give to another process, and that NCCL and UCX
  /// can register. They have a chunk of physical memory to themselves, a multiple of 2 MiB, also
  /// after the buffer has grown. Throws `Unsupported` on the host device, `pinned` and `managed`.
  template <class T>
  [[nodiscard]] Buffer<T> allocate_shareable(std::size_t count) const {
    const std::size_t bytes = detail::checked_bytes(count, sizeof(T));
    return {detail::allocate_from(detail::shareable_binding(*this), bytes, alignof(T)), count,
            alignof(T)};
  }

  /// An uninitialised array of 1, 2 or 3 dimensions, each of whose rows is aligned to 256 bytes.
  template <class T, std::size_t N>
  [[nodiscard]] PitchedBuffer<T, N> allocate(const Extent<N>& extent) const {
    return allocate(Layout<T, N>::padded(extent));
  }

  /// An uninitialised array in a layout of the caller's choice. On a GPU it starts at a multiple of
  /// 512 bytes, as a texture needs.
  template <class T, std::size_t N>
  [[nodiscard]] PitchedBuffer<T, N> allocate(const Layout<T, N>& layout,
                                             std::size_t alignment = alignof(T)) const;

  /// `count` uninitialised arrays of `length` elements each, from one allocation.
  template <class T>
  [[nodiscard]] Batch<T> allocate_batch(std::size_t count, std::size_t length) const;

  /// A view of memory on this device that no buffer owns, ordered on this context's stream. The
  /// context, or a copy of it, must outlive the view.
  template <class T>
  [[nodiscard]] View<T> view(T* data, std::size_t count) const {
    return view(data, Layout<std::remove_const_t<T>, 1>(count));
  }

  /// The same in any layout.
  template <class T, std::size_t N>
  [[nodiscard]] View<T, N> view(T* data, const Layout<std::remove_const_t<T>, N>& layout) const {
    return {data, layout, &stream()};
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
  [[nodiscard]] Buffer<T> ascending(std::size_t count, T first = {},
                                    T step = static_cast<T>(1)) const;

  /// Uniform values: integers in [min, max], reals in [min, max). An element depends only on the
  /// seed and its index, and has the same bits on every device. Indices count from `first`, so that
  /// each rank of a job can draw its own slice of one array.
  template <Number T>
  [[nodiscard]] Buffer<T> random(std::size_t count, T min, T max, Seed seed = {},
                                 std::size_t first = 0) const;

  /// Normally distributed values. Those of a GPU and of the host differ in their last digits.
  template <Real T>
  [[nodiscard]] Buffer<T> normal(std::size_t count, T mean, T stddev, Seed seed = {},
                                 std::size_t first = 0) const;

  /// Values distributed as those of `random` would be after a sort. They depend only on the seed
  /// and the count, and have the same bits on every device.
  template <Number T>
  [[nodiscard]] Buffer<T> sorted_random(std::size_t count, T min, T max, Seed seed = {}) const;

  /// Element i is `function(i)`, computed on the device, once for each i and in any order.
  /// `function` is `__host__ __device__` and callable when `const`. This one factory needs nvcc.
  template <Copyable T, class Function>
  [[nodiscard]] Buffer<T> generate(std::size_t count, const Function& function) const;

  /// Calls `function(0)`, `function(1)` and so on in order on this thread, and uploads the results.
  template <Copyable T, class Function>
  [[nodiscard]] Buffer<T> generate_on_host(std::size_t count, Function&& function) const;

  /// \name The factories, into existing memory
  /// The target is a buffer, a batch or a view on this device. Indices count from its first element
  /// along its rows. If it has another stream, the write is ordered on that stream too.
  /// \{

  /// Uploads as many `values` as the target has elements.
  template <Writable Target, std::ranges::input_range Range>
  void upload(const Target& target, Range&& values) const;

  /// Sets every element to `value`.
  template <Writable Target>
  void fill(const Target& target, const ElementOf<Target>& value) const;

  /// Sets element i to `first + i * step`.
  template <Writable Target>
    requires Number<ElementOf<Target>>
  void ascending(const Target& target, ElementOf<Target> first = {},
                 ElementOf<Target> step = static_cast<ElementOf<Target>>(1)) const;

  /// Draws uniform values.
  template <Writable Target>
    requires Number<ElementOf<Target>>
  void random(const Target& target, ElementOf<Target> min, ElementOf<Target> max, Seed seed = {},
              std::size_t first = 0) const;

  /// Draws normally distributed values.
  template <Writable Target>
    requires Real<ElementOf<Target>>
  void normal(const Target& target, ElementOf<Target> mean, ElementOf<Target> stddev,
              Seed seed = {}, std::size_t first = 0) const;

  /// Draws uniform values in order.
  template <Writable Target>
    requires Number<ElementOf<Target>>
  void sorted_random(const Target& target, ElementOf<Target> min, ElementOf<Target> max,
                     Seed seed = {}) const;

  /// Sets element i to `function(i)` on the device. It needs nvcc.
  template <Writable Target, class Function>
  void generate(const Target& target, const Function& function) const;

  /// Sets element i to `function(i)`, called in order on this thread.
  template <Writable Target, class Function>
  void generate_on_host(const Target& target, Function&& function) const;

  /// \}

  /// Whether both are copies of one context.
  friend bool operator==(const Context&, const Context&) noexcept = default;

 private:
  class State;
  friend std::shared_ptr<const detail::Binding> detail::binding_of(const Context& context);

  explicit Context(std::shared_ptr<State> state) noexcept : state_(std::move(state)) {}

  [[nodiscard]] detail::Block allocate_block(std::size_t count, std::size_t element_bytes,
                                             std::size_t alignment) const;

  /// The next seed of this context's own sequence.
  [[nodiscard]] std::uint64_t next_seed() const noexcept;

  [[nodiscard]] std::uint64_t seed_or_next(Seed seed) const noexcept {
    return seed ? *seed : next_seed();
  }

  template <Writable Target, class Write>
  void write_into(const Target& target, const Write& write) const;

  std::shared_ptr<State> state_;
};

}  // namespace quarry

#include <quarry/detail/context_templates.hpp>

#endif
