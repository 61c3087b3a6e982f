#include "command/trace/cells.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>
#include <utility>

namespace quarry::tools {
namespace {

char lower(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; }

bool is_padding(char c) {
  // The last three are the bytes of the byte-order mark.
  return c == ' ' || c == '\t' || c == '"' || c == '\xEF' || c == '\xBB' || c == '\xBF';
}

std::string_view trim(std::string_view text) {
  while (!text.empty() && is_padding(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_padding(text.back())) text.remove_suffix(1);
  return text;
}

template <class Number, class... Base>
std::optional<Number> parse_all(std::string_view text, Base... base) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  if (error != std::errc{} || end != text.data() + text.size()) return std::nullopt;
  return value;
}

/// The decimal mark may be a point or a comma.
std::optional<double> parse_real(std::string_view cell) {
  std::string text(cell);
  std::ranges::replace(text, ',', '.');
  return parse_all<double>(text);
}

}  // namespace

void split_cells(std::string_view line, char separator, std::vector<std::string_view>& cells,
                 std::size_t text_column) {
  cells.clear();
  const bool has_quotes = line.find('"') != std::string_view::npos;
  bool in_quotes = false;
  for (const auto piece : std::views::split(line, separator)) {
    if (!in_quotes) cells.emplace_back(piece.begin(), piece.end());
    cells.back() = {cells.back().begin(), piece.end()};
    if (has_quotes && std::ranges::count(piece, '"') % 2 == 1) in_quotes = !in_quotes;
  }
  for (std::size_t column = 0; column < cells.size(); ++column) {
    const std::string_view trimmed = trim(cells[column]);
    if (column != text_column || trimmed.empty()) cells[column] = trimmed;
  }
  while (!cells.empty() && cells.back().empty()) cells.pop_back();
}

std::optional<std::string> only_cell_of(std::string_view line) {
  if (line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
  if (!line.starts_with('"')) return std::nullopt;
  std::string text;
  for (std::size_t at = 1; at < line.size(); ++at) {
    if (line.substr(at).starts_with(R"("")")) {
      ++at;
    } else if (line[at] == '"') {
      const bool has_more = line.find_first_not_of(",;\t ", at + 1) != std::string_view::npos;
      return has_more ? std::nullopt : std::optional(text);
    }
    text += line[at];
  }
  return std::nullopt;
}

std::string text_of(std::string_view cell) {
  cell.remove_prefix(std::min(cell.find_first_not_of(" \t"), cell.size()));
  cell = cell.substr(0, cell.find_last_not_of(" \t") + 1);
  const bool is_quoted = cell.size() >= 2 && cell.starts_with('"') && cell.ends_with('"');
  if (is_quoted) cell = cell.substr(1, cell.size() - 2);
  std::string text;
  for (std::size_t at = 0; at < cell.size(); at += is_quoted && cell[at] == '"' ? 2 : 1) {
    if (cell[at] != '\'' || (at != 0 && cell[at - 1] != ';')) text += cell[at];
  }
  return text;
}

std::string lower_case(std::string_view cell) {
  std::string text(cell);
  std::ranges::transform(text, text.begin(), lower);
  return text;
}

bool spells(std::string_view cell, std::string_view word) {
  return std::ranges::equal(cell, word, {}, lower, lower);
}

std::optional<std::uint64_t> parse_whole(std::string_view cell) {
  if (const auto plain = parse_all<std::uint64_t>(cell)) return plain;
  if (cell.ends_with(".000") || cell.ends_with(",000")) return std::nullopt;
  const auto real = parse_real(cell);
  if (!real || *real < 0 || *real >= 0x1p53 || *real != std::floor(*real)) return std::nullopt;
  return static_cast<std::uint64_t>(*real);
}

std::optional<std::uint64_t> parse_address(std::string_view cell) {
  if (spells(cell.substr(0, 2), "0x")) return parse_all<std::uint64_t>(cell.substr(2), 16);
  if (const auto bare = parse_all<std::uint64_t>(cell, 16)) return bare;
  // A spreadsheet formats stream 0 as a number. Any other handle in that form has lost digits.
  if (spells(cell, "(nil)") || parse_real(cell) == 0.0) return 0;
  return std::nullopt;
}

std::string excerpt(std::string_view cell) {
  constexpr std::size_t most = 40;
  std::string text(cell.substr(0, most));
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return '"' + text + (cell.size() > most ? "...\"" : "\"");
}

std::optional<double> parse_time(std::string_view cell) {
  double seconds = 0;
  double field = 0;
  int colons = 0;
  double scale = 0;  // Of the next digit, once past the decimal mark.
  for (const char c : cell) {
    if (c == ':' && ++colons <= 2) {
      seconds = 60 * (seconds + std::exchange(field, 0));
    } else if (c == '.' || c == ',' || c == ':') {
      scale = 0.1;
    } else if (c < '0' || c > '9') {
      return std::nullopt;
    } else {
      field = scale == 0 ? (10 * field) + (c - '0') : field + (scale * (c - '0'));
      scale /= 10;
    }
  }
  return cell.find(':') != std::string_view::npos ? std::optional(seconds + field) : std::nullopt;
}

}  // namespace quarry::tools
