#pragma once

#include <sys/mman.h>

#include <bit>
#include <cassert>
#include <cstddef>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "support/arithmetic.hpp"

namespace quarry::detail {

/// Takes large arrays straight from the system. `malloc` would keep them after their free, or give
/// thousands back in one slow call.
template <class T>
struct SystemAllocator {
  using value_type = T;

  static T* allocate(std::size_t count) {
    if (is_small(count)) return std::allocator<T>().allocate(count);
    void* pages = mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    return static_cast<T*>(pages);
  }

  static void deallocate(T* array, std::size_t count) noexcept {
    if (is_small(count)) return std::allocator<T>().deallocate(array, count);
    munmap(array, count * sizeof(T));
  }

  static bool is_small(std::size_t count) noexcept { return count * sizeof(T) < 128 * kib; }

  friend bool operator==(SystemAllocator, SystemAllocator) noexcept = default;
};

/// An array that grows and shrinks a chunk at a time, so that no call takes longer for its size.
template <class T>
class ChunkedArray {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  T& operator[](std::size_t index) noexcept {
    return chunks_[index / per_chunk][index % per_chunk];
  }

  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    const std::size_t last = size_ / per_chunk;
    if (last == chunks_.size()) chunks_.emplace_back();
    // The first chunk starts small, since most arrays stay so.
    if (last != 0) chunks_[last].reserve(per_chunk);
    T& added = chunks_[last].emplace_back(std::forward<Arguments>(arguments)...);
    ++size_;
    return added;
  }

  void pop_back() noexcept {
    assert(size_ != 0);
    chunks_[--size_ / per_chunk].pop_back();
    // An empty chunk stays until the one before it is half empty, as it may be needed again soon.
    if (size_ + per_chunk / 2 <= (chunks_.size() - 1) * per_chunk) chunks_.pop_back();
    const bool was_large = chunks_.capacity() > 1;
    if (size_ == 0 && was_large) chunks_ = Chunks();
  }

 private:
  using Chunks = std::vector<std::vector<T, SystemAllocator<T>>>;

  /// Mapping or unmapping this many bytes takes about 0.1 ms.
  static constexpr std::size_t per_chunk = std::bit_floor(256 * kib / sizeof(T));

  Chunks chunks_;
  std::size_t size_ = 0;
};

}  // namespace quarry::detail
