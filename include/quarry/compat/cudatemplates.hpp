#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

// The pitched device arrays and heap arrays of cudatemplates, on the standard contexts.

#include <cuda_runtime_api.h>

#include <concepts>
#include <cstddef>
#include <new>
#include <type_traits>
#include <utility>

#include <quarry/copy.hpp>
#include <quarry/detail/compat.hpp>

namespace Cuda {  // NOLINT(readability-identifier-naming)

/// A size or a position, in elements. Index 0 varies fastest.
template <unsigned N>
struct Size : quarry::Extent<N> {
  /// Zero in every dimension.
  Size() = default;

  /// One value for each dimension.
  template <std::convertible_to<std::size_t>... Values>
    requires(sizeof...(Values) == N)
  QUARRY_DETAIL_HD Size(Values... values)  // NOLINT(*-explicit-*)
      : quarry::Extent<N>(static_cast<std::size_t>(values)...) {}
};

/// The shape of an array.
template <class T, unsigned N>
class Layout {
 public:
  /// No elements.
  Layout() = default;

  /// No padding.
  explicit Layout(const Size<N>& extent) { describe(quarry::Layout<T, N>(extent)); }

  /// The bytes from a row to the next.
  std::size_t getPitch() const { return stride[0] * sizeof(T); }

  /// The number of elements.
  std::size_t getNumElements() const { return quarry::Layout<T, N>(size).size(); }

  /// The same with the padding.
  std::size_t getSize() const { return stride[N - 1]; }

  /// The bytes they take, with the padding.
  std::size_t getBytes() const { return getSize() * sizeof(T); }

  Size<N> size;    ///< The number of elements in each dimension.
  Size<N> stride;  ///< The elements, padding included, in a row, in a slice, and in a volume.

 protected:
  /// Sets `size` and `stride`.
  void describe(const quarry::Layout<T, N>& layout) {
    for (unsigned i = 0; i < N; ++i) {
      size[i] = layout.extent()[i];
      stride[i] = (i + 1 < N ? layout.pitch(i + 1) : layout.padded_bytes()) / sizeof(T);
    }
  }
};

/// Where a `Storage` keeps its elements.
enum class Place : bool {
  device_pitched,  ///< On the current GPU, with padded rows.
  host_heap,       ///< On the host, with no padding.
};

/// Owns an array. Copies are deep and have finished on return, and a free waits for all the
/// device's work. Bad input throws `quarry::InvalidArgument` and changes nothing.
template <class T, unsigned N, Place place>
class Storage : public Layout<T, N> {
 public:
  /// No memory.
  Storage() = default;

  /// Uninitialised elements.
  explicit Storage(const Size<N>& extent) { alloc(extent); }

  /// The same, with a size for each dimension.
  template <std::convertible_to<std::size_t>... Sizes>
    requires(sizeof...(Sizes) == N)
  explicit Storage(Sizes... sizes) : Storage(Size<N>(sizes...)) {}

  /// Uninitialised elements, as many as `layout` has, at a pitch of its own choice.
  explicit Storage(const Layout<T, N>& layout) : Storage(layout.size) {}

  /// A copy of `other`.
  Storage(const Storage& other) : Layout<T, N>() { clone(other); }

  /// A copy of storage in another place.
  template <Place other_place>
  Storage(const Storage<T, N, other_place>& other) {  // NOLINT(*-explicit-*)
    clone(other);
  }

  /// A copy of the box of `extent` elements from `offset` on.
  template <Place other_place>
  Storage(const Storage<T, N, other_place>& other, const Size<N>& offset, const Size<N>& extent) {
    const quarry::View<const T, N> box = other.view().subview(offset, extent);
    alloc(extent);
    quarry::copy(view_, box);
  }

  /// Takes over `other`'s memory.
  Storage(Storage&& other) noexcept { swap(other); }

  /// Replaces the memory with a copy of `other`'s, or with `other`'s own if that is moved.
  Storage& operator=(Storage other) noexcept {
    swap(other);
    return *this;
  }

  /// Frees the memory, and then takes uninitialised elements.
  void alloc(const Size<N>& extent) {
    const auto layout = on_device ? quarry::Layout<T, N>::padded(extent, texture_alignment)
                                  : quarry::Layout<T, N>(extent);
    const auto context = on_device ? quarry::detail::current_context() : quarry::Context::host();
    free();
    memory_ = quarry::detail::own_raw(static_cast<T*>(
        quarry::allocate_raw(context, layout.padded_bytes(), std::align_val_t{texture_alignment})));
    view_ = context.view(memory_.get(), layout);
    this->describe(layout);
  }

  /// The same, with a size for each dimension.
  template <std::convertible_to<std::size_t>... Sizes>
    requires(sizeof...(Sizes) == N)
  void alloc(Sizes... sizes) {
    alloc(Size<N>(sizes...));
  }

  /// The same, at the present `size`.
  void alloc() { alloc(this->size); }

  /// The same as `alloc`.
  void realloc(const Size<N>& extent) { alloc(extent); }

  /// The same as `alloc`, with a size for each dimension or with none.
  template <std::convertible_to<std::size_t>... Sizes>
  void realloc(Sizes... sizes) {
    alloc(sizes...);
  }

  /// Frees the memory. `size` stays as it is.
  void free() noexcept {
    memory_.reset();
    view_ = {};
  }

  /// The first element; null if there is no memory.
  T* getBuffer() noexcept { return memory_.get(); }

  /// The same, read-only.
  const T* getBuffer() const noexcept { return memory_.get(); }

  /// Sets every byte to `value`, the padding too.
  void initMem(int value) {
    if (view_.empty()) return;
    const auto context = quarry::Context::for_device(view_.stream()->device());
    context.fill(
        context.view(reinterpret_cast<std::byte*>(getBuffer()), view_.layout().padded_bytes()),
        static_cast<std::byte>(value));
    context.synchronize();
  }

  /// The elements, for Quarry's own copies and factories.
  quarry::View<T, N> view() & noexcept { return view_; }

  /// The same, read-only.
  quarry::View<const T, N> view() const& noexcept { return view_; }

  /// The same for a temporary, to be read within the statement.
  quarry::TemporaryView<T, N>&& view(quarry::TemporaryView<T, N>&& result = {}) const&& noexcept {
    return result.of(view_);
  }

 private:
  static constexpr bool on_device = place == Place::device_pitched;

  /// What `cudaMallocPitch` gives, and a texture over the memory needs.
  static constexpr std::size_t texture_alignment = 512;

  template <Place other_place>
  void clone(const Storage<T, N, other_place>& other) {
    this->size = other.size;
    if (other.getBuffer() == nullptr) return;
    alloc();
    quarry::copy(view_, other.view());
  }

  void swap(Storage& other) noexcept {
    std::swap<Layout<T, N>>(*this, other);
    memory_.swap(other.memory_);
    std::swap(view_, other.view_);
  }

  quarry::detail::RawPointer<T> memory_;
  quarry::View<T, N> view_;
};

/// \{
/// An array on the current GPU, with padded rows.
template <class T, unsigned N>
using DeviceMemoryPitched = Storage<T, N, Place::device_pitched>;
template <class T>
using DeviceMemoryPitched1D = DeviceMemoryPitched<T, 1>;
template <class T>
using DeviceMemoryPitched2D = DeviceMemoryPitched<T, 2>;
template <class T>
using DeviceMemoryPitched3D = DeviceMemoryPitched<T, 3>;
/// \}

/// \{
/// An array on the host, with no padding.
template <class T, unsigned N>
using HostMemoryHeap = Storage<T, N, Place::host_heap>;
template <class T>
using HostMemoryHeap1D = HostMemoryHeap<T, 1>;
template <class T>
using HostMemoryHeap2D = HostMemoryHeap<T, 2>;
template <class T>
using HostMemoryHeap3D = HostMemoryHeap<T, 3>;
/// \}

/// Copies between arrays of one size.
template <class T, unsigned N, Place to, Place from>
void copy(Storage<T, N, to>& target, const Storage<T, N, from>& source) {
  quarry::copy(target.view(), source.view());
}

/// Copies a box of `extent` elements.
template <class T, unsigned N, Place to, Place from>
void copy(Storage<T, N, to>& target, const Storage<T, N, from>& source,
          const std::type_identity_t<Size<N>>& target_offset,
          const std::type_identity_t<Size<N>>& source_offset,
          const std::type_identity_t<Size<N>>& extent) {
  quarry::copy(target.view().subview(target_offset, extent),
               source.view().subview(source_offset, extent));
}

}  // namespace Cuda

#endif
