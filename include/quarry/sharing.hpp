#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <array>
#include <cstddef>
#include <cstdint>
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

/// What a handle lets another process do.
enum class Permission : std::uint8_t {
  read_write,  ///< It opens as a `SharedView<T>` or a `SharedView<const T>`.
  read_only,   ///< It opens only as a `SharedView<const T>`, and a kernel that writes it faults.
};

namespace detail {

/// Another process's memory, mapped for as long as this lives.
struct OpenedBlock {
  void* pointer = nullptr;
  std::size_t bytes = 0;
};

[[nodiscard]] QUARRY_API SharedHandle share_region(const Region& region, Permission permission);

[[nodiscard]] QUARRY_API std::shared_ptr<const OpenedBlock> open_block(
    Device device, std::span<const std::byte> handle, Permission needed);

/// The handle of a tensor's block, which is the same at every call. PyTorch orders the processes.
[[nodiscard]] QUARRY_API SharedHandle send_tensor(Allocator& allocator, void* pointer,
                                                  std::size_t bytes);

/// The block behind such a handle, which has one address however often it is received. Dropping the
/// result waits for nothing: the block and its chunks are kept until their owner wants them back.
[[nodiscard]] QUARRY_API std::shared_ptr<void> receive_tensor(Device device,
                                                              std::span<const std::byte> handle);

}  // namespace detail

/// Lets other processes open `elements`, until their memory is freed or replaced. They see all the
/// work that is queued on its stream by now. Constant elements are always read-only. Throws
/// `Unsupported` unless the memory is from `Context::allocate_shareable`.
template <class T>
  requires Copyable<std::remove_const_t<T>>
[[nodiscard]] SharedHandle share(const View<T>& elements,
                                 Permission permission = Permission::read_write) {
  return detail::share_region(detail::region_of(elements),
                              std::is_const_v<T> ? Permission::read_only : permission);
}

/// The same for a whole buffer.
template <Copyable T>
[[nodiscard]] SharedHandle share(const Buffer<T>& buffer,
                                 Permission permission = Permission::read_write) {
  return share(buffer.view(), permission);
}

/// The elements of another process's buffer, with no copy. Copies share them. The memory stays
/// valid until the last copy goes, even if its owner frees it or dies.
template <class T>
class SharedView {
 public:
  /// Opens a handle from `share` on `context`'s device, after waiting for the work that came before
  /// that call. Throws `InvalidArgument` if it is damaged, stale or another user's, or if it is
  /// read-only and `T` is not `const`.
  SharedView(const Context& context, std::span<const std::byte> handle)
      : stream_(std::make_shared<const Stream>(context.stream())),
        block_(detail::open_block(
            context.device(), handle,
            std::is_const_v<T> ? Permission::read_only : Permission::read_write)) {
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
