#pragma once

#include <cstddef>
#include <utility>

#include <quarry/detail/binding.hpp>

namespace quarry {

/// Owns an array in a device's memory, and keeps its allocator and stream alive.
template <class T>
class Buffer {
 public:
  /// An empty buffer.
  Buffer() noexcept = default;
  Buffer(Buffer&& other) noexcept
      : block_(std::exchange(other.block_, {})), size_(std::exchange(other.size_, 0)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(block_, other.block_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Buffer() {
    if (block_.pointer == nullptr) return;
    block_.binding->allocator->deallocate(block_.pointer, size_ * sizeof(T), block_.binding->stream);
  }

  /// The first element; null if there is none.
  [[nodiscard]] T* data() const noexcept { return static_cast<T*>(block_.pointer); }

  /// The number of elements.
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

 private:
  friend class Context;

  Buffer(detail::Block block, std::size_t size) noexcept : block_(std::move(block)), size_(size) {}

  detail::Block block_;
  std::size_t size_ = 0;
};

}  // namespace quarry
