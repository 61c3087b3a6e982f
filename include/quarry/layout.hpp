#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <concepts>
#include <cstddef>

#include <quarry/allocator.hpp>
#include <quarry/detail/checks.hpp>
#include <quarry/detail/region.hpp>

namespace quarry {

/// A size or a position in `N` dimensions, counted in elements: x, which varies fastest, then y
/// and z.
template <std::size_t N>
class Extent {
  static_assert(N >= 1 && N <= 3, "an extent has 1, 2 or 3 dimensions");

 public:
  /// Zero in every dimension.
  constexpr Extent() noexcept = default;

  /// One value for each dimension, as in `Extent{width, height}`.
  template <std::integral... Values>
    requires(sizeof...(Values) == N)
  QUARRY_DETAIL_HD constexpr Extent(Values... values) noexcept  // NOLINT(*-explicit-*)
      : values_{static_cast<std::size_t>(values)...} {}

  /// The value in one dimension.
  QUARRY_DETAIL_HD constexpr std::size_t operator[](std::size_t dimension) const noexcept {
    return values_[dimension];
  }

  /// The value in one dimension, to be changed.
  QUARRY_DETAIL_HD constexpr std::size_t& operator[](std::size_t dimension) noexcept {
    return values_[dimension];
  }

  /// Whether both are the same in every dimension.
  friend constexpr bool operator==(const Extent&, const Extent&) noexcept = default;

 private:
  std::size_t values_[N]{};
};

/// Takes the number of dimensions from the number of values.
template <std::integral... Values>
Extent(Values...) -> Extent<sizeof...(Values)>;

/// Where the elements of an array lie in memory. Those of a row are side by side, and there may be
/// padding after each row and each slice.
///
/// The constructors throw `InvalidArgument` if a size overflows or a pitch cannot work.
template <class T, std::size_t N>
class Layout {
 public:
  /// No elements.
  constexpr Layout() noexcept = default;

  /// No padding.
  explicit Layout(const Extent<N>& extent) : extent_(extent) {
    for (std::size_t i = 1; i < N; ++i) pitches_[i] = padded_bytes_of(i - 1);
    check();
  }

  /// Rows that start `row_pitch` bytes apart.
  Layout(const Extent<N>& extent, std::size_t row_pitch)
    requires(N >= 2)
      : extent_(extent) {
    pitches_[1] = row_pitch;
    if constexpr (N == 3) pitches_[2] = padded_bytes_of(1);
    check();
  }

  /// The same, with slices that start `slice_pitch` bytes apart: a multiple of `row_pitch`.
  Layout(const Extent<N>& extent, std::size_t row_pitch, std::size_t slice_pitch)
    requires(N == 3)
      : extent_(extent), pitches_{sizeof(T), row_pitch, slice_pitch} {
    check();
  }

  /// Rows padded to a multiple both of `row_alignment` bytes and of the element's size. For rows
  /// that start at such a multiple, ask `Context::allocate` for that alignment too.
  [[nodiscard]] static Layout padded(const Extent<N>& extent,
                                     std::size_t row_alignment = default_alignment) {
    if constexpr (N == 1) {
      return Layout(extent);
    } else {
      return Layout(extent, detail::padded_pitch(extent[0], sizeof(T), row_alignment));
    }
  }

  /// The number of elements in each dimension.
  [[nodiscard]] QUARRY_DETAIL_HD const Extent<N>& extent() const noexcept { return extent_; }

  /// The bytes from an element to the next in `dimension`: 1 gives the row pitch, 2 the slice
  /// pitch.
  [[nodiscard]] QUARRY_DETAIL_HD std::size_t pitch(std::size_t dimension) const noexcept {
    return pitches_[dimension];
  }

  /// The number of elements in all.
  [[nodiscard]] QUARRY_DETAIL_HD std::size_t size() const noexcept {
    std::size_t count = 1;
    for (std::size_t i = 0; i < N; ++i) count *= extent_[i];
    return count;
  }

  /// The memory that an array in this layout takes, with the padding after its last row. For a view
  /// of a part of an array, that may reach past the array's end.
  [[nodiscard]] QUARRY_DETAIL_HD std::size_t padded_bytes() const noexcept {
    return size() == 0 ? 0 : pitches_[N - 1] * extent_[N - 1];
  }

  /// The bytes from the first element to the one at `position`.
  [[nodiscard]] QUARRY_DETAIL_HD std::size_t offset(const Extent<N>& position) const noexcept {
    std::size_t bytes = position[0] * sizeof(T);
    for (std::size_t i = 1; i < N; ++i) bytes += position[i] * pitches_[i];
    return bytes;
  }

  /// Whether both put the same elements in the same places.
  friend bool operator==(const Layout&, const Layout&) noexcept = default;

 private:
  template <class, std::size_t>
  friend class View;

  [[nodiscard]] std::size_t padded_bytes_of(std::size_t dimension) const {
    return detail::checked_bytes(extent_[dimension], pitches_[dimension]);
  }

  void check() const {
    for (std::size_t i = 1; i < N; ++i) {
      detail::check_pitch(pitches_[i], padded_bytes_of(i - 1),
                          i == 1 ? alignof(T) : pitches_[i - 1]);
    }
    static_cast<void>(padded_bytes_of(N - 1));
  }

  Extent<N> extent_;
  std::size_t pitches_[N]{sizeof(T)};
};

}  // namespace quarry

#endif
