#pragma once

#include <iconv.h>

#include <string>
#include <string_view>

namespace quarry::tools {

/// Turns text into UTF-8, a piece at a time.
class Decoder {
 public:
  /// `encoding` is a name that `iconv` knows.
  explicit Decoder(const char* encoding);
  ~Decoder() { iconv_close(converter_); }

  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// A character that `piece` ends within comes with the next piece. Throws `TraceError` if the
  /// text is not in the encoding.
  [[nodiscard]] std::string decode(std::string_view piece);

 private:
  iconv_t converter_;
  std::string pending_;
};

[[nodiscard]] bool is_utf8(std::string_view text);

}  // namespace quarry::tools
