#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <quarry/buffer.hpp>
#include <quarry/copy.hpp>
#include <quarry/detail/factories.hpp>
#include <quarry/layout.hpp>
#include <quarry/view.hpp>

namespace quarry {

/// Owns arrays of one length and a table of pointers to them, all in one allocation.
///
/// Its view has a row for each array, so one `copy` or one factory serves all of them.
template <class T>
class Batch {
 public:
  /// The type of an element.
  using value_type = T;

  /// An empty batch that belongs to no device.
  Batch() noexcept = default;

  /// Takes over `other`'s memory, and leaves it as if default-constructed.
  Batch(Batch&& other) noexcept { *this = std::move(other); }

  /// Frees this batch's memory and takes over `other`'s.
  Batch& operator=(Batch&& other) noexcept {
    storage_ = std::move(other.storage_);
    view_ = std::exchange(other.view_, {});
    host_table_ = std::exchange(other.host_table_, {});
    return *this;
  }

  /// The number of arrays.
  [[nodiscard]] std::size_t size() const noexcept { return view_.extent()[1]; }

  /// The number of elements in each array.
  [[nodiscard]] std::size_t length() const noexcept { return view_.extent()[0]; }

  /// Whether there are no arrays.
  [[nodiscard]] bool empty() const noexcept { return size() == 0; }

  /// One array, which is aligned to 256 bytes. Throws `InvalidArgument` if it is out of range.
  [[nodiscard]] View<T> operator[](std::size_t index) const& { return view_.slice(index); }

  /// The same for a temporary batch, to be read within the statement.
  [[nodiscard]] View<const T> operator[](std::size_t index) const&& { return view_.slice(index); }

  /// All the arrays: x is the element and y the array.
  [[nodiscard]] View<T, 2> view() const& noexcept { return view_; }

  /// The same for a temporary batch, to be read within the statement.
  [[nodiscard]] TemporaryView<T, 2>&& view(TemporaryView<T, 2>&& result = {}) const&& noexcept {
    return result.of(view_);
  }

  /// The arrays' addresses, in host memory.
  [[nodiscard]] const std::vector<T*>& host_table() const noexcept { return host_table_; }

  /// The same addresses in the device's memory, for kernels and for cuBLAS's batched calls. They
  /// are written in the stream's order.
  [[nodiscard]] T** device_table() const noexcept {
    return reinterpret_cast<T**>(storage_.data() + view_.layout().padded_bytes());
  }

  /// \{
  /// The one allocation, and through it the stream and the allocator.
  [[nodiscard]] const ByteBuffer& storage() const& noexcept { return storage_; }
  [[nodiscard]] const ByteBuffer&& storage() const&& noexcept { return std::move(storage_); }
  /// \}

  /// Declares that `stream` uses the memory too, so that it is reused only behind both streams.
  void use_on(const Stream& stream) const { storage_.use_on(stream); }

  /// An uninitialised batch of the same shape on the host device. It needs context.hpp.
  [[nodiscard]] Batch host_twin() const;

  /// Waits for the work queued on the stream, and returns the arrays.
  [[nodiscard]] std::vector<std::vector<T>> to_host() const {
    const std::vector<T> all = detail::download<T>(detail::region_of(view_));
    std::vector<std::vector<T>> arrays;
    arrays.reserve(size());
    for (auto row = all.begin(); arrays.size() < size(); row += length()) {
      arrays.emplace_back(row, row + length());
    }
    return arrays;
  }

 private:
  friend class Context;

  /// `storage` has room for `layout` and then for the table.
  Batch(ByteBuffer storage, const Layout<T, 2>& layout) : storage_(std::move(storage)) {
    const Stream& stream = storage_.stream();
    view_ = {layout.size() == 0 ? nullptr : reinterpret_cast<T*>(storage_.data()), layout, &stream};
    host_table_.reserve(size());
    for (std::size_t i = 0; i < size(); ++i) host_table_.push_back(view_.slice(i).data());
    // A kernel, unlike an upload, never waits for the device.
    detail::write_ascending(detail::Region::flat(device_table(), size() * sizeof(T*)),
                            {reinterpret_cast<std::uintptr_t>(view_.data()), layout.pitch(1)},
                            stream);
  }

  ByteBuffer storage_;
  View<T, 2> view_;
  std::vector<T*> host_table_;
};

}  // namespace quarry

#endif
