#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

// Composable Kernel's `DeviceMem`, on the current GPU's standard context.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <utility>

#include <quarry/detail/compat.hpp>

namespace ck {

/// Owns bytes of device memory. Every call has finished on return, and a free waits for all the
/// device's work. Every failure is a `std::runtime_error`.
struct DeviceMem {
  /// No memory.
  DeviceMem() noexcept = default;

  /// `bytes` of uninitialised memory.
  DeviceMem(std::size_t bytes) { Realloc(bytes); }  // NOLINT(*-explicit-*)

  /// New memory with the same contents.
  DeviceMem(const DeviceMem& other) : DeviceMem(other.mMemSize) {
    quarry::detail::copy_bytes(mpDeviceBuf, other.mpDeviceBuf, mMemSize);
  }

  /// Takes over `other`'s memory.
  DeviceMem(DeviceMem&& other) noexcept { swap(other); }

  /// Replaces the memory with a copy of `other`'s, or with `other`'s own if that is moved.
  DeviceMem& operator=(DeviceMem other) noexcept {
    swap(other);
    return *this;
  }

  ~DeviceMem() { free_(mpDeviceBuf); }

  /// Frees the memory, and then takes `bytes` of new. After a failure there is none.
  void Realloc(std::size_t bytes) {
    free_(std::exchange(mpDeviceBuf, nullptr));
    mMemSize = 0;
    try {
      mpDeviceBuf = quarry::allocate_raw(quarry::detail::current_context(), bytes);
    } catch (const quarry::OutOfMemory& error) {
      throw quarry::Error(error.what());
    }
    mMemSize = bytes;
    free_ = quarry::detail::RawDeleter(mpDeviceBuf);
  }

  /// The memory.
  void* GetDeviceBuffer() const noexcept { return mpDeviceBuf; }

  /// Its size in bytes.
  std::size_t GetBufferSize() const noexcept { return mMemSize; }

  /// Fills the memory from `host`.
  void ToDevice(const void* host) const { ToDevice(host, mMemSize); }

  /// Fills its first `bytes` from `host`. Throws if it has fewer.
  void ToDevice(const void* host, std::size_t bytes) const {
    quarry::detail::check_range(0, bytes, mMemSize);
    quarry::detail::copy_bytes(mpDeviceBuf, host, bytes);
  }

  /// Copies the memory to `host`.
  void FromDevice(void* host) const { FromDevice(host, mMemSize); }

  /// Copies its first `bytes` to `host`. Throws if it has fewer.
  void FromDevice(void* host, std::size_t bytes) const {
    quarry::detail::check_range(0, bytes, mMemSize);
    quarry::detail::copy_bytes(host, mpDeviceBuf, bytes);
  }

  /// Sets every byte to zero.
  void SetZero() const { SetValue(std::uint8_t{0}); }

  /// Fills the memory with copies of `value`. Throws unless a whole number of them fit.
  template <class T>
  void SetValue(T value) const {
    quarry::detail::check_whole_elements(mMemSize, sizeof(T));
    if (mMemSize == 0) return;
    const quarry::Context context = quarry::detail::context_of(mpDeviceBuf);
    context.fill(context.view(static_cast<T*>(mpDeviceBuf), mMemSize / sizeof(T)), value);
    context.synchronize();
  }

  void* mpDeviceBuf = nullptr;  ///< The memory.
  std::size_t mMemSize = 0;     ///< Its size in bytes.

 private:
  void swap(DeviceMem& other) noexcept {
    std::swap(mpDeviceBuf, other.mpDeviceBuf);
    std::swap(mMemSize, other.mMemSize);
    std::swap(free_, other.free_);
  }

  quarry::detail::RawDeleter free_;
};

}  // namespace ck

#endif
