#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

// Prints device memory through moderngpu's util/format.h, where that is present.

#include <cstddef>
#include <cstdio>
#include <string>
#include <vector>

#include <quarry/compat/moderngpu/memory.hpp>

#ifdef QUARRY_DETAIL_HAS_MODERNGPU

namespace mgpu {

/// The first `count` elements as text, in rows of `columns`. `op(index, value)` formats each.
template <class T, class Op>
std::string FormatArrayOp(const CudaDeviceMem<T>& memory, std::size_t count, Op op, int columns) {
  std::vector<T> values;
  quarry::check_cuda(memory.ToHost(values, count), "downloading an array to format");
  return FormatArrayOp(values, op, columns);
}

/// The same for all the elements.
template <class T, class Op>
std::string FormatArrayOp(const CudaDeviceMem<T>& memory, Op op, int columns) {
  return FormatArrayOp(memory, memory.Size(), op, columns);
}

/// Writes that text to standard output.
template <class T, class Op>
void PrintArrayOp(const CudaDeviceMem<T>& memory, Op op, int columns) {
  std::fputs(FormatArrayOp(memory, op, columns).c_str(), stdout);
}

/// Writes the first `count` elements to standard output, each in a `printf` format.
template <class T>
void PrintArray(const CudaDeviceMem<T>& memory, std::size_t count, const char* format,
                int columns) {
  std::fputs(FormatArrayOp(memory, count, FormatOpPrintf(format), columns).c_str(), stdout);
}

/// The same for all the elements.
template <class T>
void PrintArray(const CudaDeviceMem<T>& memory, const char* format, int columns) {
  PrintArray(memory, memory.Size(), format, columns);
}

}  // namespace mgpu

#endif

#endif
