#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "command/trace/lines.hpp"

namespace quarry::tools {

/// Where a log has each column.
struct Columns {
  char separator;
  std::size_t count;
  std::size_t action;
  std::size_t pointer;
  std::size_t size;
  std::size_t stream;
  std::size_t thread;  // This and the rest are `count` if there is none.
  std::size_t time;
  std::size_t device;
  std::size_t label;

  [[nodiscard]] std::size_t needed() const { return std::max({action, pointer, size, stream}) + 1; }
};

struct Header {
  Columns columns;
  /// The line that was just read, if the log has no header and that is its first row.
  std::optional<std::string_view> first_row;
};

/// Reads up to the header, or to a first row in RMM's columns. Throws if there is neither.
[[nodiscard]] Header find_header(LineReader& lines);

/// Whether a line has enough of a row, with any separator, to be a damaged one and not other text.
[[nodiscard]] bool resembles_a_row(std::string_view line);

enum class RowKind : std::uint8_t { allocate, free, failure, header, unknown };

/// What a cell of the Action column says.
[[nodiscard]] RowKind kind_of(std::string_view action);

}  // namespace quarry::tools
