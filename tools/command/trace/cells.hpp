#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quarry::tools {

/// Replaces `cells` with those of `line`, less their quotes and padding and the empty ones at the
/// end. The cell `text_column` is left as it is, for `text_of`.
void split_cells(std::string_view line, char separator, std::vector<std::string_view>& cells,
                 std::size_t text_column = std::string_view::npos);

/// What `line` holds if all of it is one quoted cell. A spreadsheet that expected another separator
/// saves a row in that way.
[[nodiscard]] std::optional<std::string> only_cell_of(std::string_view line);

/// A user's text in a cell, without its padding, quotes or the apostrophes that keep it text.
[[nodiscard]] std::string text_of(std::string_view cell);

[[nodiscard]] std::string lower_case(std::string_view cell);

/// Whether `cell` is `word`, in any letter case.
[[nodiscard]] bool spells(std::string_view cell, std::string_view word);

/// A whole number, also in a spreadsheet's forms "4096.0" and "4,096E+03". Anything that might hold
/// a thousands separator, such as "4.000", is refused.
[[nodiscard]] std::optional<std::uint64_t> parse_whole(std::string_view cell);

/// A pointer or a stream handle as `printf` writes it: hexadecimal, or "(nil)".
[[nodiscard]] std::optional<std::uint64_t> parse_address(std::string_view cell);

/// `cell` in quotes for a message: short, and with nothing that a terminal would act on.
[[nodiscard]] std::string excerpt(std::string_view cell);

/// The seconds in a time such as 01:02:03.5, 01:02:03:500000 or 02:03,5.
[[nodiscard]] std::optional<double> parse_time(std::string_view cell);

}  // namespace quarry::tools
