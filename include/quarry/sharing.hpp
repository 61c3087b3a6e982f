#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include <quarry/buffer.hpp>
#include <quarry/context.hpp>

namespace quarry {

/// Names a buffer to the other processes of the same user on this machine. It is plain bytes, to be
/// sent any way you like.
using SharedHandle = std::array<std::byte, 64>;

namespace detail {

/// Another process's memory, mapped for as long as this lives.
struct OpenedBlock {
  void* pointer = nullptr;
  std::size_t bytes = 0;
};

/// Offers the first `bytes` of a block that has `capacity`.
[[nodiscard]] QUARRY_API SharedHandle share_block(Allocator& allocator, void* pointer,
                                                  std::size_t capacity, std::size_t bytes,
                                                  const Stream& stream);

[[nodiscard]] QUARRY_API std::shared_ptr<const OpenedBlock> open_block(
    Device device, std::span<const std::byte> handle);

}  // namespace detail

/// Lets other processes open `buffer`, until it is freed. They see all the work that is queued on
/// its stream by now. Throws `Unsupported` unless the memory is from `pool` on a GPU.
template <Copyable T>
[[nodiscard]] SharedHandle share(const Buffer<T>& buffer) {
  return detail::share_block(*buffer.allocator(), buffer.data(), buffer.capacity() * sizeof(T),
                             buffer.size_bytes(), buffer.stream());
}

/// The elements of another process's buffer, with no copy. Copies share them. The memory stays
/// valid until the last copy goes, even if its owner frees it or dies.
template <class T>
class SharedView {
 public:
  /// Opens a handle from `share` on `context`'s device, after waiting for the work that came before
  /// that call. Throws `InvalidArgument` if it is damaged, stale or another user's.
  SharedView(const Context& context, std::span<const std::byte> handle)
      : stream_(std::make_shared<const Stream>(context.stream())),
        block_(detail::open_block(context.device(), handle)) {
    detail::check_whole_elements(block_->bytes, sizeof(T));
  }

  /// \{
  /// A move is a copy too, so that none is ever empty.
  SharedView(const SharedView&) noexcept = default;
  SharedView& operator=(const SharedView&) noexcept = default;
  /// \}

  /// The first element.
  [[nodiscard]] T* data() const noexcept { return static_cast<T*>(block_->pointer); }

  /// The number of elements.
  [[nodiscard]] std::size_t size() const noexcept { return block_->bytes / sizeof(T); }

  /// All the elements, ordered on the context's stream.
  [[nodiscard]] View<T> view() const& {
    return {data(), Layout<std::remove_const_t<T>, 1>(size()), stream_.get()};
  }

  /// The same for a temporary, which may be the last copy: to be read within the statement.
  [[nodiscard]] TemporaryView<T>&& view(TemporaryView<T>&& result = {}) const&& {
    return result.of(view());
  }

 private:
  std::shared_ptr<const Stream> stream_;
  std::shared_ptr<const detail::OpenedBlock> block_;
};

}  // namespace quarry

#endif
