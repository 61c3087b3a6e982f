#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

// PyPO's `MemUtils`, on the current GPU's standard context.

#include <cuComplex.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>
#include <vector>

#include <quarry/detail/compat.hpp>

/// Throws a `quarry::CudaError` that names the call and its place, unless it returns success. It is
/// a block, so its semicolon may be left out.
// NOLINTNEXTLINE(readability-identifier-naming)
#define gpuErrchk(...)                                                                   \
  {                                                                                      \
    ::quarry::check_cuda((__VA_ARGS__),                                                  \
                         #__VA_ARGS__ " at " __FILE__ ":" QUARRY_DETAIL_TEXT(__LINE__)); \
  }
#define QUARRY_DETAIL_TEXT(macro) QUARRY_DETAIL_TEXT_OF(macro)
#define QUARRY_DETAIL_TEXT_OF(token) #token

/// Makes and copies lists of arrays. Device arrays last until `cudaDeviceReset`. Bad input throws
/// `quarry::InvalidArgument` and changes nothing.
class MemUtils {
 public:
  /// `n` device arrays of `size` uninitialised elements each.
  static std::vector<float*> cuMallFloat(int n, int size) {
    return allocate<float>(quarry::detail::current_context(), n, size);
  }

  /// The same for complex elements.
  static std::vector<cuFloatComplex*> cuMallComplex(int n, int size) {
    return allocate<cuFloatComplex>(quarry::detail::current_context(), n, size);
  }

  /// `n` host arrays of `size` uninitialised elements each, for `deallocFloatHost` to free.
  static std::vector<float*> cuMallFloatStack(int n, int size) {
    return allocate<float>(quarry::Context::host(), n, size);
  }

  /// The same for complex elements, and `deallocComplexHost`.
  static std::vector<cuFloatComplex*> cuMallComplexStack(int n, int size) {
    return allocate<cuFloatComplex>(quarry::Context::host(), n, size);
  }

  /// Copies `size` elements of each source to its target, and has finished on return. The pointers
  /// tell the direction, so `H2D` changes nothing.
  static void cuMemCpFloat(const std::vector<float*>& targets, const std::vector<float*>& sources,
                           int size, [[maybe_unused]] bool H2D = true) {
    copy(targets, sources, size);
  }

  /// The same for complex elements.
  static void cuMemCpComplex(const std::vector<cuFloatComplex*>& targets,
                             const std::vector<cuFloatComplex*>& sources, int size,
                             [[maybe_unused]] bool H2D = true) {
    copy(targets, sources, size);
  }

  /// Frees arrays from `cuMallFloatStack`.
  static void deallocFloatHost(const std::vector<float*>& arrays) { free(arrays); }

  /// Frees arrays from `cuMallComplexStack`.
  static void deallocComplexHost(const std::vector<cuFloatComplex*>& arrays) { free(arrays); }

 private:
  static std::size_t not_negative(int value, const char* name) {
    if (value >= 0) return static_cast<std::size_t>(value);
    throw quarry::InvalidArgument(std::string(name) + " is negative: " + std::to_string(value));
  }

  template <class T>
  static std::vector<T*> allocate(const quarry::Context& context, int n, int size) {
    const std::size_t bytes = not_negative(size, "the size") * sizeof(T);
    std::vector<T*> arrays(not_negative(n, "the number of arrays"));
    try {
      for (T*& array : arrays) array = static_cast<T*>(quarry::allocate_raw(context, bytes));
    } catch (...) {
      for (T* array : arrays) quarry::free_raw(array);
      throw;
    }
    return arrays;
  }

  template <class T>
  static void copy(const std::vector<T*>& targets, const std::vector<T*>& sources, int size) {
    const std::size_t bytes = not_negative(size, "the size") * sizeof(T);
    quarry::detail::check_same_count(targets.size(), sources.size(), "arrays");
    for (const T* target : targets) quarry::detail::check_holds(target, bytes);
    for (const T* source : sources) quarry::detail::check_holds(source, bytes);
    for (std::size_t i = 0; i < targets.size(); ++i) {
      quarry::detail::copy_bytes(targets[i], sources[i], bytes);
    }
  }

  template <class T>
  static void free(const std::vector<T*>& arrays) {
    for (const T* array : arrays) {
      const auto block = quarry::find_raw(array);
      if (array == nullptr || (block && block->allocator->device().is_host())) continue;
      throw quarry::InvalidArgument("an array is already freed, or is no host array of MemUtils");
    }
    for (const T* array : arrays) quarry::free_raw(array);
  }
};

#endif
