#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <quarry/buffer.hpp>
#include <quarry/layout.hpp>
#include <quarry/view.hpp>

namespace quarry {

/// Owns an array of 1, 2 or 3 dimensions whose rows may be padded. It behaves as a `Buffer` does.
template <class T, std::size_t N>
class PitchedBuffer {
 public:
  /// The type of an element.
  using value_type = T;

  /// An empty buffer that belongs to no device.
  PitchedBuffer() noexcept = default;

  /// Takes over `other`'s memory, and leaves it as if default-constructed.
  PitchedBuffer(PitchedBuffer&& other) noexcept
      : storage_(std::move(other.storage_)), view_(std::exchange(other.view_, {})) {}

  /// Frees this buffer's memory and takes over `other`'s.
  PitchedBuffer& operator=(PitchedBuffer&& other) noexcept {
    storage_ = std::move(other.storage_);
    view_ = std::exchange(other.view_, {});
    return *this;
  }

  /// The first element; null if there is none.
  [[nodiscard]] T* data() const noexcept { return view_.data(); }

  /// Where the elements lie.
  [[nodiscard]] const Layout<T, N>& layout() const noexcept { return view_.layout(); }

  /// The number of elements in each dimension.
  [[nodiscard]] const Extent<N>& extent() const noexcept { return view_.extent(); }

  /// The number of elements in all.
  [[nodiscard]] std::size_t size() const noexcept { return view_.size(); }

  /// Whether there are no elements.
  [[nodiscard]] bool empty() const noexcept { return view_.empty(); }

  /// \{
  /// The memory with its padding, and through it the stream and the allocator.
  [[nodiscard]] const ByteBuffer& storage() const& noexcept { return storage_; }
  [[nodiscard]] const ByteBuffer&& storage() const&& noexcept { return std::move(storage_); }
  /// \}

  /// All the elements.
  [[nodiscard]] View<T, N> view() const& noexcept { return view_; }

  /// The box of `extent` elements from `offset` on. Throws `InvalidArgument` if it is out of range.
  [[nodiscard]] View<T, N> view(const Extent<N>& offset, const Extent<N>& extent) const& {
    return view_.subview(offset, extent);
  }

  /// \{
  /// The same for a temporary buffer, to be read within the statement.
  [[nodiscard]] TemporaryView<T, N>&& view(TemporaryView<T, N>&& result = {}) const&& noexcept {
    return result.of(view_);
  }
  [[nodiscard]] TemporaryView<T, N>&& view(const Extent<N>& offset, const Extent<N>& extent,
                                           TemporaryView<T, N>&& result = {}) const&& {
    return result.of(view(offset, extent));
  }
  /// \}

  /// Lets it be passed as a `View<T, N>` or a `View<const T, N>`.
  template <class U>
    requires std::is_same_v<std::remove_const_t<U>, T>
  operator View<U, N>() const& noexcept {  // NOLINT(*-explicit-*)
    return view_;
  }

  /// A temporary buffer converts only to read-only elements.
  operator View<T, N>() const&& = delete;

  /// Declares that `stream` uses the memory too, so that it is reused only behind both streams.
  void use_on(const Stream& stream) const { storage_.use_on(stream); }

  /// A new buffer with the same layout and elements.
  [[nodiscard]] PitchedBuffer clone() const { return {storage_.clone(), layout()}; }

  /// Sets every element to `value`.
  void fill(const T& value) const
    requires Copyable<T>
  {
    detail::fill_in_place(detail::region_of(view_), std::addressof(value), sizeof(T));
  }

  /// Sets every byte to zero, the padding too.
  void zero() const { storage_.zero(); }

  /// Waits for the work queued on the stream, and returns the elements without padding.
  [[nodiscard]] std::vector<T> to_host() const
    requires Copyable<T>
  {
    return detail::download<T>(detail::region_of(view_));
  }

 private:
  friend class Context;

  PitchedBuffer(ByteBuffer storage, const Layout<T, N>& layout)
      : storage_(std::move(storage)),
        view_(reinterpret_cast<T*>(storage_.data()), layout, storage_.view().stream()) {}

  ByteBuffer storage_;
  View<T, N> view_;
};

}  // namespace quarry

#endif
