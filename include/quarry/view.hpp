#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include <quarry/detail/checks.hpp>
#include <quarry/detail/region.hpp>
#include <quarry/detail/transfer.hpp>
#include <quarry/layout.hpp>
#include <quarry/stream.hpp>

namespace quarry {

template <class T, std::size_t N = 1>
class View;

namespace detail {

template <class T, std::size_t N>
Region region_of(const View<T, N>& view) noexcept;

inline constexpr auto dynamic_extent = static_cast<std::size_t>(-1);

/// `std::span` or `cuda::std::span` over `T`s, recognised without the cost of their headers.
template <class Span, class T>
concept SpanOver = std::is_convertible_v<T (*)[], typename Span::element_type (*)[]>;

}  // namespace detail

/// Elements that something else owns, in `N` dimensions. It is cheap to copy, and a kernel can take
/// it by value. Narrowing or recasting it throws `InvalidArgument` if the result does not fit.
template <class T, std::size_t N>
class View {
  using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;

 public:
  /// The type of an element, without `const`.
  using value_type = std::remove_const_t<T>;

  /// The number of dimensions.
  static constexpr std::size_t rank = N;

  /// No elements.
  constexpr View() noexcept = default;

  /// `count` elements in host memory. For a device's memory, see `Context::view`.
  View(T* data, std::size_t count)
    requires(N == 1)
      : View(data, Layout<value_type, 1>(count)) {}

  /// Elements in host memory, or else on the device of `stream`, which must outlive the view.
  View(T* data, const Layout<value_type, N>& layout, const Stream* stream = nullptr)
      : data_(data), layout_(layout), stream_(stream) {
    detail::check_pointer(data, layout.size(), alignof(T));
  }

  /// The same elements, read-only.
  template <std::same_as<value_type> U>
    requires std::is_const_v<T>
  QUARRY_DETAIL_HD View(const View<U, N>& other) noexcept  // NOLINT(*-explicit-*)
      : data_(other.data()), layout_(other.layout()), stream_(other.stream()) {}

  /// The first element.
  [[nodiscard]] QUARRY_DETAIL_HD T* data() const noexcept { return data_; }

  /// Where the elements lie.
  [[nodiscard]] QUARRY_DETAIL_HD const Layout<value_type, N>& layout() const noexcept {
    return layout_;
  }

  /// The number of elements in each dimension.
  [[nodiscard]] QUARRY_DETAIL_HD const Extent<N>& extent() const noexcept {
    return layout_.extent();
  }

  /// The number of elements in all.
  [[nodiscard]] QUARRY_DETAIL_HD std::size_t size() const noexcept { return layout_.size(); }

  /// Whether there are no elements.
  [[nodiscard]] QUARRY_DETAIL_HD bool empty() const noexcept { return size() == 0; }

  /// The stream that orders work on the memory; null for plain host memory.
  [[nodiscard]] QUARRY_DETAIL_HD const Stream* stream() const noexcept { return stream_; }

  /// The element at x, y and z, for code that runs where the memory is. It is not checked.
  template <std::integral... Indices>
    requires(sizeof...(Indices) == N)
  QUARRY_DETAIL_HD T& operator()(Indices... position) const noexcept {
    return *at(Extent<N>(position...));
  }

  /// The element at `index`, for code that runs where the memory is. It is not checked.
  QUARRY_DETAIL_HD T& operator[](std::size_t index) const noexcept
    requires(N == 1)
  {
    return data_[index];
  }

  /// Waits for the work queued on its stream, and returns the elements without padding.
  [[nodiscard]] std::vector<value_type> to_host() const
    requires std::is_trivially_copyable_v<T>
  {
    return detail::download<value_type>(detail::region_of(*this));
  }

  /// The same for the element at x, y and z. Throws `InvalidArgument` if that is out of range.
  template <std::integral... Indices>
    requires(sizeof...(Indices) == N && std::is_trivially_copyable_v<T>)
  [[nodiscard]] value_type element(Indices... position) const {
    const Extent<N> place(position...);
    for (std::size_t i = 0; i < N; ++i) detail::check_range(place[i], 1, extent()[i]);
    return detail::download<value_type>(detail::Region::flat(at(place), sizeof(T), stream_))[0];
  }

  /// The box of `extent` elements whose first is at `offset`.
  [[nodiscard]] View subview(const Extent<N>& offset, const Extent<N>& extent) const {
    for (std::size_t i = 0; i < N; ++i) {
      detail::check_range(offset[i], extent[i], this->extent()[i]);
    }
    View part = *this;
    part.layout_.extent_ = extent;
    if (!part.empty()) part.data_ = at(offset);
    return part;
  }

  /// One row of two dimensions, or one slice of three.
  [[nodiscard]] auto slice(std::size_t index) const
    requires(N >= 2)
  {
    detail::check_range(index, 1, extent()[N - 1]);
    Layout<value_type, N - 1> lower;
    for (std::size_t i = 0; i + 1 < N; ++i) {
      lower.extent_[i] = extent()[i];
      lower.pitches_[i] = layout_.pitch(i);
    }
    Extent<N> offset;
    offset[N - 1] = index;
    return View<T, N - 1>(empty() ? data_ : at(offset), lower, stream_);
  }

  /// The same memory in another layout.
  template <std::size_t M>
    requires(N == 1)
  [[nodiscard]] View<T, M> reshaped(const Layout<value_type, M>& layout) const {
    detail::check_range(0, layout.padded_bytes(), size() * sizeof(T));
    return {data_, layout, stream_};
  }

  /// The same bytes as elements of another type, such as `std::byte`, or `float` for complex ones.
  template <class U>
  [[nodiscard]] auto as() const {
    using Element = std::conditional_t<std::is_const_v<T>, const U, U>;
    const std::size_t row_bytes = extent()[0] * sizeof(T);
    detail::check_whole_elements(row_bytes, sizeof(U));
    Layout<std::remove_const_t<U>, N> recast;
    recast.extent_ = extent();
    recast.extent_[0] = row_bytes / sizeof(U);
    for (std::size_t i = 1; i < N; ++i) recast.pitches_[i] = layout_.pitch(i);
    recast.check();
    return View<Element, N>(reinterpret_cast<Element*>(data_), recast, stream_);
  }

  /// Converts to a `cuda::std::span` or a `std::span`.
  template <template <class, std::size_t> class Span, class U>
    requires(N == 1 && detail::SpanOver<Span<U, detail::dynamic_extent>, T>)
  operator Span<U, detail::dynamic_extent>() const noexcept {  // NOLINT(*-explicit-*)
    return {data_, size()};
  }

 private:
  [[nodiscard]] QUARRY_DETAIL_HD T* at(const Extent<N>& position) const noexcept {
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data_) + layout_.offset(position));
  }

  T* data_ = nullptr;
  Layout<value_type, N> layout_;
  const Stream* stream_ = nullptr;
};

/// What `view()` gives for a temporary owner, whose memory is freed at the end of the statement. It
/// can be read or passed as a source there, but neither written nor kept in an `auto` variable.
///
/// `auto` would keep a returned value even if that cannot be copied. So `view()` builds this in a
/// default argument, which lasts as long as the statement, and returns a reference to it.
template <class T, std::size_t N = 1>
class TemporaryView : public View<const T, N> {
 public:
  /// No elements.
  TemporaryView() noexcept = default;

  /// \{
  /// To keep a view, first give its owner a name.
  TemporaryView(const TemporaryView&) = delete;
  TemporaryView& operator=(const TemporaryView&) = delete;
  /// \}

  /// Refers to `elements` from now on, and returns itself.
  [[nodiscard]] TemporaryView&& of(const View<const T, N>& elements) noexcept {
    View<const T, N>::operator=(elements);
    return std::move(*this);
  }
};

namespace detail {

template <class T, std::size_t N>
View<T, N> view_of(const View<T, N>& view) {
  return view;
}

template <class Owner>
auto view_of(const Owner& owner) -> decltype(View(owner.view())) {
  return owner.view();
}

template <class T, std::size_t N>
Region region_of(const View<T, N>& view) noexcept {
  Region region = Region::flat(view.data(), view.extent()[0] * sizeof(T), view.stream());
  if constexpr (N >= 2) {
    region.height = view.extent()[1];
    region.row_pitch = view.layout().pitch(1);
    region.slice_pitch = region.row_pitch * region.height;
  }
  if constexpr (N == 3) {
    region.depth = view.extent()[2];
    region.slice_pitch = view.layout().pitch(2);
  }
  return region;
}

}  // namespace detail

/// A `View`, or something whose `view()` returns one, such as a buffer or a batch.
template <class Storage>
concept Viewable = requires(const Storage& storage) { detail::view_of(storage); };

/// The type of a `Viewable`'s elements, which is `const` if they are read-only.
template <Viewable Storage>
using ElementOf = std::remove_pointer_t<decltype(detail::view_of(std::declval<Storage>()).data())>;

/// A `Viewable` whose elements may be written.
template <class Storage>
concept Writable = Viewable<Storage> && !std::is_const_v<ElementOf<Storage>> &&
                   std::is_trivially_copyable_v<ElementOf<Storage>>;

}  // namespace quarry

#endif
