#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>

#include "support/mutex.hpp"

namespace quarry::detail {

/// A value that is made on first use. It is never destroyed, since static buffers and threads call
/// into the library while the process exits.
///
/// Declare it `static constinit`, in place of a static that is initialised at run time. A `fork`
/// does not wait for one of those, and its child would then wait for ever for the thread that was
/// initialising it.
template <class T>
class Lazy {
 public:
  template <class Make>
  T& get(const Make& make) {
    T* const value = value_.load(std::memory_order_acquire);
    return value != nullptr ? *value : make_once(make);
  }

  T& get() {
    return get([] { return T(); });
  }

 private:
  template <class Make>
  [[gnu::noinline, gnu::cold]] T& make_once(const Make& make) {
    const std::scoped_lock lock(mutex_);
    if (value_ == nullptr) value_ = new (storage_.data()) T(make());
    return *value_;
  }

  std::atomic<T*> value_{nullptr};
  Mutex mutex_;
  alignas(T) std::array<std::byte, sizeof(T)> storage_{};
};

}  // namespace quarry::detail
