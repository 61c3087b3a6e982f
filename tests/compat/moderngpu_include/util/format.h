#pragma once

// Stands in for the header that moderngpu's users keep.

#include <array>
#include <cstdio>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming)
namespace mgpu {

struct FormatOpPrintf {
  explicit FormatOpPrintf(const char* text) : format(text) {}

  template <class T>
  std::string operator()(int /*index*/, T value) const {
    std::array<char, 32> text{};
    std::snprintf(text.data(), text.size(), format, value);
    return text.data();
  }

  const char* format;
};

template <class T, class Op>
std::string FormatArrayOp(const std::vector<T>& values, Op op, int columns) {
  std::string text;
  for (int index = 0; const T& value : values) {
    text += op(index, value);
    text += ++index % columns == 0 ? '\n' : ' ';
  }
  return text;
}

}  // namespace mgpu
// NOLINTEND(readability-identifier-naming)
