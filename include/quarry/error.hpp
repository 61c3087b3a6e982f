#pragma once

#include <driver_types.h>

#include <cstddef>
#include <new>
#include <stdexcept>
#include <string>

#include <quarry/detail/export.hpp>

namespace quarry {

/// The base of every exception Quarry throws, except `OutOfMemory`.
class QUARRY_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller passed something that cannot work. Nothing was changed.
class QUARRY_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The request is sound, but this device, driver or strategy cannot serve it.
class QUARRY_API Unsupported : public Error {
 public:
  using Error::Error;
};

/// The object is from before a `cudaDeviceReset`, or from the parent of this forked process.
class QUARRY_API DeviceLost : public Error {
 public:
  using Error::Error;
};

/// A CUDA call failed.
class QUARRY_API CudaError : public Error {
 public:
  /// Describes `code` as the reason why `action` failed.
  CudaError(cudaError_t code, const std::string& action);

  /// What CUDA returned.
  [[nodiscard]] cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

/// There was no memory left, even after every cache was emptied. The allocator still works.
class QUARRY_API OutOfMemory : public std::bad_alloc {
 public:
  /// A failed request for `requested_bytes`, explained by `message`.
  OutOfMemory(std::size_t requested_bytes, const std::string& message)
      : requested_bytes_(requested_bytes), message_(message) {}

  /// What was asked for, where the memory is, and what to do about it.
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

  /// The size of the request that failed.
  [[nodiscard]] std::size_t requested_bytes() const noexcept { return requested_bytes_; }

 private:
  std::size_t requested_bytes_;
  std::runtime_error message_;  // Unlike a string, it copies without throwing.
};

/// Throws a `CudaError` unless `status`, the result of a runtime call, is success. The failure is
/// taken out of `cudaGetLastError`, so that it does not surface a second time.
QUARRY_API void check_cuda(cudaError_t status, const char* action);

}  // namespace quarry
