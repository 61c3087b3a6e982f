#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

// moderngpu's kernels come with its util/util.h, which defines the same names, so where that can be
// included it is used in their place. QUARRY_MODERNGPU_STANDALONE says that it is some other file.
#if __has_include("util/util.h") && __has_include("util/format.h") && \
                                                  !defined(QUARRY_MODERNGPU_STANDALONE)
#define QUARRY_DETAIL_HAS_MODERNGPU

#include <cuda.h>

// clang-format off
#include "util/util.h"
#include "util/format.h"
// clang-format on

#else

#include <atomic>
#include <type_traits>
#include <utility>

namespace mgpu {

/// An object that deletes itself when its last reference goes.
class CudaBase {
 public:
  CudaBase() = default;
  virtual ~CudaBase() = default;

  CudaBase(const CudaBase&) = delete;
  CudaBase& operator=(const CudaBase&) = delete;

  /// Adds a reference, and returns how many there are.
  virtual long AddRef() { return ++references_; }

  /// Drops a reference.
  virtual void Release() {
    if (--references_ == 0) delete this;
  }

 private:
  std::atomic<long> references_{0};
};

/// Holds a reference to a `CudaBase`.
template <class T>
class intrusive_ptr {
 public:
  /// Null.
  intrusive_ptr() noexcept = default;

  /// Adds a reference to `object`.
  intrusive_ptr(T* object) : object_(object) {  // NOLINT(*-explicit-*)
    if (object_ != nullptr) object_->AddRef();
  }

  /// Adds a reference to what `other` holds.
  intrusive_ptr(const intrusive_ptr& other) : intrusive_ptr(other.get()) {}

  /// The same for a derived class.
  template <class U>
    requires std::is_convertible_v<U*, T*>
  intrusive_ptr(const intrusive_ptr<U>& other)  // NOLINT(*-explicit-*)
      : intrusive_ptr(other.get()) {}

  /// Takes over `other`'s reference.
  intrusive_ptr(intrusive_ptr&& other) noexcept { swap(other); }

  /// Drops this reference and holds `other`'s.
  intrusive_ptr& operator=(intrusive_ptr other) noexcept {
    swap(other);
    return *this;
  }

  ~intrusive_ptr() {
    if (object_ != nullptr) object_->Release();
  }

  /// Holds `object` instead.
  void reset(T* object = nullptr) { intrusive_ptr(object).swap(*this); }

  /// Exchanges references.
  void swap(intrusive_ptr& other) noexcept { std::swap(object_, other.object_); }

  /// \{
  /// The object that it holds.
  T* get() const noexcept { return object_; }
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  // NOLINTNEXTLINE(*-explicit-*)
  operator T*() const noexcept { return object_; }
  /// \}

 private:
  T* object_ = nullptr;
};

}  // namespace mgpu

#endif

#endif
