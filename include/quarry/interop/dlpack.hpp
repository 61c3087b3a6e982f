#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <dlpack/dlpack.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include <quarry/detail/memory_kind.hpp>
#include <quarry/element.hpp>
#include <quarry/error.hpp>
#include <quarry/event.hpp>
#include <quarry/view.hpp>

namespace quarry {

/// Calls a DLPack tensor's own deleter.
struct DlpackDeleter {
  /// Frees `tensor`.
  template <class Tensor>
  void operator()(Tensor* tensor) const noexcept {
    tensor->deleter(tensor);
  }
};

/// Owns a DLPack tensor until `release()` hands it to a consumer, who then calls its deleter.
using DlpackTensor = std::unique_ptr<DLManagedTensor, DlpackDeleter>;

namespace detail {

/// `std::complex` or `cuda::std::complex`, recognised without the cost of their headers.
template <class T>
concept Complex = Real<typename T::value_type> && requires(T value) { value.imag(); };

/// A buffer, a pitched buffer or a batch of numbers, as an rvalue.
template <class Owner>
concept Exportable = !std::is_reference_v<Owner> && !std::copyable<std::remove_const_t<Owner>> &&
                     std::movable<Owner> && (Number<ElementOf<Owner>> || Complex<ElementOf<Owner>>);

template <class Owner>
Allocator& allocator_of(const Owner& owner) {
  if constexpr (requires { owner.storage(); }) {
    return *owner.storage().allocator();
  } else {
    return *owner.allocator();
  }
}

template <class T>
constexpr DLDataType dlpack_type() noexcept {
  DLDataTypeCode code = std::is_signed_v<T> ? kDLInt : kDLUInt;
  if (Real<T>) code = std::is_same_v<T, __nv_bfloat16> ? kDLBfloat : kDLFloat;
  if (Complex<T>) code = kDLComplex;
  return {static_cast<std::uint8_t>(code), 8 * sizeof(T), 1};
}

inline DLDevice dlpack_device(Device device, const void* data) {
  const MemoryKind kind = memory_kind(device, data);
  if (kind == MemoryKind::pageable) return {kDLCPU, 0};
  if (kind == MemoryKind::pinned) return {kDLCUDAHost, 0};
  if (kind == MemoryKind::managed) return {kDLCUDAManaged, 0};
  return {kDLCUDA, device.ordinal()};
}

/// Orders `consumer` after the owner's stream, or waits for that if there is none. It takes the
/// owner only if nothing has thrown.
template <class Tensor, class Owner>
std::unique_ptr<Tensor, DlpackDeleter> export_dlpack(Owner& owner, const Stream* consumer) {
  using T = ElementOf<Owner>;
  const auto view = view_of(owner);
  constexpr std::size_t rank = decltype(view)::rank;
  if (view.stream() == nullptr) {
    throw InvalidArgument("the buffer belongs to no device, so it cannot be exported");
  }

  struct Export {
    Tensor tensor;
    std::int64_t shape[rank]{};
    std::int64_t strides[rank]{};
    Owner owner;
  };
  auto result = std::make_unique<Export>();
  for (std::size_t i = 0; i < rank; ++i) {
    check_whole_elements(view.layout().pitch(i), sizeof(T));
    result->shape[rank - 1 - i] = static_cast<std::int64_t>(view.extent()[i]);
    result->strides[rank - 1 - i] = static_cast<std::int64_t>(view.layout().pitch(i) / sizeof(T));
  }
  result->tensor.dl_tensor = {.data = view.data(),
                              .device = dlpack_device(view.stream()->device(), view.data()),
                              .ndim = rank,
                              .dtype = dlpack_type<T>(),
                              .shape = result->shape,
                              .strides = result->strides,
                              .byte_offset = 0};
  result->tensor.manager_ctx = result.get();
  result->tensor.deleter = [](Tensor* self) { delete static_cast<Export*>(self->manager_ctx); };
  if (consumer == nullptr) {
    // The consumer's streams are unknown, and it may drop the tensor while they still use it.
    result->tensor.deleter = [](Tensor* self) {
      auto* whole = static_cast<Export*>(self->manager_ctx);
      after_device_work(allocator_of(whole->owner), whole,
                        [](void* data) { delete static_cast<Export*>(data); });
    };
  }
  if constexpr (requires { result->tensor.version; }) result->tensor.version = {1, 0};
  if (consumer != nullptr) {
    consumer->wait(Event(*view.stream()));
    owner.use_on(*consumer);
  } else {
    view.stream()->synchronize();
  }
  result->owner = std::move(owner);
  return std::unique_ptr<Tensor, DlpackDeleter>(&result.release()->tensor);
}

}  // namespace detail

/// Turns a buffer, a pitched buffer or a batch into a DLPack tensor, without a copy. Its shape
/// lists the slowest dimension first. If this throws, the buffer is still the caller's.
///
/// It waits for the buffer's stream, so the elements are ready for anyone. The deleter waits for
/// the device, as `cudaFree` does.
template <detail::Exportable Owner>
[[nodiscard]] DlpackTensor to_dlpack(Owner&& buffer) {
  return detail::export_dlpack<DLManagedTensor>(buffer, nullptr);
}

/// The same for a consumer that works on `stream`. Nothing waits: the elements are ready on that
/// stream, and the deleter's free comes after the work queued there.
template <detail::Exportable Owner>
[[nodiscard]] DlpackTensor to_dlpack(Owner&& buffer, const Stream& stream) {
  return detail::export_dlpack<DLManagedTensor>(buffer, &stream);
}

#ifdef DLPACK_MAJOR_VERSION

/// Owns the versioned tensor of DLPack 1, as `DlpackTensor` does the older kind.
using VersionedDlpackTensor = std::unique_ptr<DLManagedTensorVersioned, DlpackDeleter>;

/// `to_dlpack` for a consumer that takes a versioned tensor. It needs the dlpack.h of 1.0 or later.
template <detail::Exportable Owner>
[[nodiscard]] VersionedDlpackTensor to_versioned_dlpack(Owner&& buffer) {
  return detail::export_dlpack<DLManagedTensorVersioned>(buffer, nullptr);
}

/// The same for a consumer that works on `stream`.
template <detail::Exportable Owner>
[[nodiscard]] VersionedDlpackTensor to_versioned_dlpack(Owner&& buffer, const Stream& stream) {
  return detail::export_dlpack<DLManagedTensorVersioned>(buffer, &stream);
}

#endif

}  // namespace quarry

#endif
