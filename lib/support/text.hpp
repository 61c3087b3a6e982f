#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace quarry::detail {

/// `text` without the white space around it.
inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

/// `text` with its ASCII letters in lower case, whatever the locale.
inline std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return result;
}

/// Empty unless `text` is on, off, true, false, yes, no, 1 or 0.
inline std::optional<bool> parse_flag(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "on" || word == "true" || word == "yes" || word == "1") return true;
  if (word == "off" || word == "false" || word == "no" || word == "0") return false;
  return std::nullopt;
}

/// The user's `text` as it appears in a message, cut short if it is long.
inline std::string in_quotes(std::string_view text) {
  constexpr std::size_t longest = 200;
  return '"' + std::string(text.substr(0, longest)) + (text.size() > longest ? "...\"" : "\"");
}

/// Such as "1 block" or "2 blocks".
inline std::string count_of(std::size_t count, const char* noun) {
  return std::to_string(count) + ' ' + noun + (count == 1 ? "" : "s");
}

/// What to add to a message about a spec's bad option, which may be the end of a number like 1,5.
inline const char* comma_hint(std::string_view option) {
  const bool is_number = option.find_first_of("0123456789") == 0;
  return is_number ? ". A comma separates options, so a number cannot have one" : "";
}

}  // namespace quarry::detail
