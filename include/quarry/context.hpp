#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include <quarry/allocator.hpp>
#include <quarry/buffer.hpp>
#include <quarry/detail/export.hpp>
#include <quarry/device.hpp>
#include <quarry/stream.hpp>

namespace quarry {

/// A device, a stream and an allocator: the place where buffers are made.
///
/// Copies share all three. Every method is thread-safe.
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
    return {allocate_block(count, sizeof(T), alignment), count};
  }

  /// Whether both are copies of one context.
  friend bool operator==(const Context&, const Context&) noexcept = default;

 private:
  class State;

  explicit Context(std::shared_ptr<State> state) noexcept : state_(std::move(state)) {}

  [[nodiscard]] detail::Block allocate_block(std::size_t count, std::size_t element_bytes,
                                             std::size_t alignment) const;

  /// The next seed of this context's own sequence, which is the same in every run.
  [[nodiscard]] std::uint64_t next_seed() const noexcept;

  std::shared_ptr<State> state_;
};

}  // namespace quarry
