#pragma once

// Stands in for the header that moderngpu's users keep. What matters is that it defines these three
// names, and that a pointer does not convert to an `intrusive_ptr`.

#include <utility>

// NOLINTBEGIN(readability-identifier-naming, *-explicit-*)
namespace mgpu {

class noncopyable {};

class CudaBase : public noncopyable {
 public:
  virtual ~CudaBase() = default;
  long AddRef() { return ++count_; }
  void Release() {
    if (--count_ == 0) delete this;
  }

 private:
  long count_ = 0;
};

template <class T>
class intrusive_ptr {
 public:
  intrusive_ptr() = default;
  explicit intrusive_ptr(T* held) : held_(held) {
    if (held != nullptr) held->AddRef();
  }
  intrusive_ptr(const intrusive_ptr& other) : intrusive_ptr(other.held_) {}
  intrusive_ptr& operator=(intrusive_ptr other) {
    swap(other);
    return *this;
  }
  ~intrusive_ptr() {
    if (held_ != nullptr) held_->Release();
  }

  void reset(T* held = nullptr) { *this = intrusive_ptr(held); }
  void swap(intrusive_ptr& other) noexcept { std::swap(held_, other.held_); }
  T* get() const { return held_; }
  T* operator->() const { return held_; }
  operator T*() const { return held_; }

 private:
  T* held_ = nullptr;
};

}  // namespace mgpu
// NOLINTEND(readability-identifier-naming, *-explicit-*)
