#include "command/trace/encoding.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdint>

#include "command/trace/error.hpp"

namespace quarry::tools {

Decoder::Decoder(const char* encoding) : converter_(iconv_open("UTF-8", encoding)) {
  if (reinterpret_cast<std::intptr_t>(converter_) == -1) {
    throw TraceError(std::string("this system cannot read ") + encoding + "; save it as UTF-8");
  }
}

std::string Decoder::decode(std::string_view piece) {
  pending_ += piece;
  std::string text(2 * pending_.size(), '\0');
  char* in = pending_.data();
  char* out = text.data();
  std::size_t in_left = pending_.size();
  std::size_t out_left = text.size();
  if (iconv(converter_, &in, &in_left, &out, &out_left) == SIZE_MAX && errno != EINVAL) {
    throw TraceError("its text is damaged; save it as UTF-8");
  }
  pending_.erase(0, pending_.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

bool is_utf8(std::string_view text) try {
  return std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; }) ||
         Decoder("UTF-8").decode(text) == text;
} catch (const TraceError&) {
  return false;
}

}  // namespace quarry::tools
