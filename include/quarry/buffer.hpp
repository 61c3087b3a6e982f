#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include <quarry/detail/binding.hpp>
#include <quarry/detail/transfer.hpp>
#include <quarry/element.hpp>

namespace quarry {

/// Owns an array in a device's memory, and keeps its allocator and stream alive.
///
/// Its elements are never constructed or destroyed. As with a pointer, a `const` buffer still lets
/// them be written.
template <class T>
class Buffer {
 public:
  /// The type of an element.
  using value_type = T;

  /// An empty buffer that belongs to no device.
  Buffer() noexcept = default;

  /// Takes over `other`'s memory, and leaves it empty.
  Buffer(Buffer&& other) noexcept
      : block_(std::exchange(other.block_, {})), size_(std::exchange(other.size_, 0)) {}

  /// Frees this buffer's memory and takes over `other`'s.
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }

  /// Frees the memory once the work queued on the stream is done with it. Does not wait.
  ~Buffer() {
    if (block_.pointer == nullptr) return;
    block_.binding->allocator->deallocate(block_.pointer, size_bytes(), block_.binding->stream);
  }

  /// Exchanges everything with `other`.
  void swap(Buffer& other) noexcept {
    std::swap(block_, other.block_);
    std::swap(size_, other.size_);
  }

  /// The first element; null if there is no memory.
  [[nodiscard]] T* data() const noexcept { return static_cast<T*>(block_.pointer); }

  /// The number of elements.
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// The size of the elements in bytes.
  [[nodiscard]] std::size_t size_bytes() const noexcept { return size_ * sizeof(T); }

  /// Whether there are no elements.
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

  /// Declares that `stream` uses the memory too, so that its free waits for both streams.
  void use_on(const Stream& stream) const {
    if (block_.pointer != nullptr) block_.binding->allocator->use_on(block_.pointer, stream);
  }

  /// Waits for the work queued on the buffer's stream, and returns the elements.
  [[nodiscard]] std::vector<T> to_host() const
    requires Copyable<T>
  {
    return empty() ? std::vector<T>() : detail::download<T>(region());
  }

 private:
  friend class Context;

  Buffer(detail::Block block, std::size_t size) noexcept : block_(std::move(block)), size_(size) {}

  [[nodiscard]] detail::Region region() const noexcept {
    if (empty()) return {};
    return detail::Region::flat(data(), size_bytes(), &block_.binding->stream);
  }

  detail::Block block_;
  std::size_t size_ = 0;
};

}  // namespace quarry
