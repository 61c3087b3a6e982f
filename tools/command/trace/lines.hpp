#pragma once

#include <cstddef>
#include <functional>
#include <istream>
#include <optional>
#include <string>
#include <string_view>

#include "command/trace/encoding.hpp"

namespace quarry::tools {

/// Reads lines that end in LF, CRLF or CR, holding only a block of the input at a time.
class LineReader {
 public:
  static constexpr std::size_t max_line_bytes = std::size_t{64} << 10;

  /// `on_read` is told how many bytes have been read so far, after each block.
  LineReader(std::istream& in, std::function<void(std::size_t)> on_read)
      : in_(in), on_read_(std::move(on_read)) {}

  /// The next line, without any quotes around all of it. It is valid until the call after.
  [[nodiscard]] std::optional<std::string_view> next();

  /// The number of the latest line, from 1.
  [[nodiscard]] std::size_t number() const { return number_; }

  /// Whether the input stopped before the latest line's line end.
  [[nodiscard]] bool unterminated() const { return unterminated_; }

 private:
  void refill();

  std::istream& in_;
  std::function<void(std::size_t)> on_read_;
  std::optional<Decoder> utf16_;
  std::string buffer_;
  std::optional<std::string> unquoted_line_;
  std::size_t position_ = 0;
  std::size_t bytes_read_ = 0;
  std::size_t number_ = 0;
  bool unterminated_ = false;
};

}  // namespace quarry::tools
