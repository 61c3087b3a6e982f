#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

// Not included by quarry.hpp, because CCCL's header takes longer to compile than all of Quarry's.

#include <cuda/std/array>
#include <cuda/std/mdspan>

#include <algorithm>
#include <cstddef>

#include <quarry/view.hpp>

namespace quarry {

/// What `to_mdspan` returns.
template <class T, std::size_t N>
using Mdspan = cuda::std::mdspan<T, cuda::std::dextents<std::size_t, N>, cuda::std::layout_stride>;

/// The same elements as an `mdspan`, whose indices are x, y and z. Throws `InvalidArgument` if a
/// pitch is not a whole number of elements, which those that Quarry chooses always are.
template <Viewable Storage>
[[nodiscard]] auto to_mdspan(const Storage& storage) {
  using T = ElementOf<Storage>;
  const auto view = detail::view_of(storage);
  constexpr std::size_t rank = decltype(view)::rank;
  cuda::std::array<std::size_t, rank> extents{};
  cuda::std::array<std::size_t, rank> strides{};
  for (std::size_t i = 0; i < rank; ++i) {
    detail::check_whole_elements(view.layout().pitch(i), sizeof(T));
    extents[i] = view.extent()[i];
    strides[i] = std::max<std::size_t>(view.layout().pitch(i) / sizeof(T), 1);
  }
  using Result = Mdspan<T, rank>;
  return Result(view.data(),
                typename Result::mapping_type(typename Result::extents_type(extents), strides));
}

/// A temporary owner's memory would be freed before its `mdspan` is used.
template <Viewable Owner>
  requires requires(const Owner& owner) { owner.view(); }
void to_mdspan(const Owner&& owner) = delete;

/// And so would the memory of its view.
template <class T, std::size_t N>
void to_mdspan(const TemporaryView<T, N>& view) = delete;

}  // namespace quarry

#endif
