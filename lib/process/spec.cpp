#include <algorithm>
#include <array>
#include <charconv>
#include <limits>

#include <quarry/error.hpp>
#include <quarry/spec.hpp>

#include "support/format.hpp"
#include "support/text.hpp"

namespace quarry {
namespace {

using detail::in_quotes;
using detail::lower_case;
using detail::trimmed;

constexpr std::size_t longest_spec = 8192;
constexpr std::string_view digits = "0123456789";

/// The bytes in one of `unit`, which is in lower case; 0 if it is not a unit.
std::size_t unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const std::size_t power = std::string_view("kmgtp").find(unit.front());
  const std::string_view rest = unit.substr(1);
  const bool is_binary = rest.empty() || rest == "i" || rest == "ib";
  if (power == std::string_view::npos || (!is_binary && rest != "b")) return 0;
  std::size_t bytes = 1;
  for (std::size_t step = 0; step <= power; ++step) bytes *= is_binary ? 1024 : 1000;
  return bytes;
}

bool is_name(std::string_view text) {
  return !text.empty() &&
         text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_") == std::string_view::npos;
}

}  // namespace

std::size_t parse_size(std::string_view text) {
  const auto bad = [&](const char* why) { return InvalidArgument(in_quotes(text) + why); };
  std::string_view rest = trimmed(text);
  const auto take_digits = [&] {
    const std::string_view run = rest.substr(0, rest.find_first_not_of(digits));
    rest.remove_prefix(run.size());
    return run;
  };
  const std::string_view whole = take_digits();
  const bool has_point = rest.starts_with('.');
  rest.remove_prefix(has_point ? 1 : 0);
  const std::string_view fraction = take_digits();
  const std::size_t unit = unit_bytes(lower_case(trimmed(rest)));
  if ((whole.empty() && fraction.empty()) || unit == 0) {
    throw bad(" is not a size; write bytes, or a number and a unit, such as 512MiB or 1.5GB");
  }
  if (unit == 1 && has_point) throw bad(" is not a size: bytes are whole, and have no separators");

  // The fraction's bytes, rounded down exactly: from the last digit to the first.
  std::size_t part = 0;
  for (std::size_t left = fraction.size(); left != 0; --left) {
    part = (part + static_cast<std::size_t>(fraction[left - 1] - '0') * unit) / 10;
  }
  std::size_t count = 0;
  const auto parsed = std::from_chars(whole.data(), whole.data() + whole.size(), count);
  if (parsed.ec == std::errc::result_out_of_range ||
      count > (std::numeric_limits<std::size_t>::max() - part) / unit) {
    throw bad(" overflows a 64-bit size");
  }
  return count * unit + part;
}

std::string format_size(std::size_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1023.995; ++unit) value /= 1024;
  return fmt::format("{:.2f} {}", value, units.at(unit));
}

Spec::Spec(std::string_view text) {
  const auto bad = [&](const std::string& why) {
    return InvalidArgument("the allocator spec " + in_quotes(text) + " " + why);
  };
  if (text.size() > longest_spec) throw bad("is longer than 8192 characters");
  if (text.find('\0') != std::string_view::npos) {
    throw InvalidArgument("a spec has a null character");
  }
  const std::size_t colon = text.find(':');
  name_ = lower_case(trimmed(text.substr(0, colon)));
  if (name_.empty()) throw bad("names no strategy");
  if (!is_name(name_)) throw bad("is not of the form name[:key=value,...]");

  std::string_view rest = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  while (!rest.empty()) {
    const std::string_view option = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(option.size() + 1, rest.size()));
    if (trimmed(option).empty()) continue;
    const std::size_t equals = option.find('=');
    const std::string key = lower_case(trimmed(option.substr(0, equals)));
    const std::string_view value =
        equals == std::string_view::npos ? "on" : trimmed(option.substr(equals + 1));
    if (!is_name(key))
      throw bad("has " + in_quotes(option) + " where key=value belongs" + detail::comma_hint(key));
    if (value.empty()) throw bad("gives no value for " + key);
    if (!options_.emplace(key, value).second) {
      throw bad("gives " + key + " twice" + detail::comma_hint(key));
    }
  }
}

std::optional<std::string> Spec::text(std::string_view key) const {
  const auto option = options_.find(lower_case(key));
  return option != options_.end() ? std::optional(option->second) : std::nullopt;
}

std::optional<std::size_t> Spec::size(std::string_view key) const {
  const std::optional<std::string> value = text(key);
  try {
    return value ? std::optional(parse_size(*value)) : std::nullopt;
  } catch (const InvalidArgument& error) {
    throw InvalidArgument("the option " + std::string(key) + ": " + error.what());
  }
}

std::optional<bool> Spec::flag(std::string_view key) const {
  const std::optional<std::string> value = text(key);
  if (!value) return std::nullopt;
  if (const std::optional<bool> is_on = detail::parse_flag(*value)) return is_on;
  throw InvalidArgument("the option " + std::string(key) + ": " + in_quotes(*value) +
                        " is neither on nor off");
}

std::string Spec::to_string() const {
  std::string text = name_;
  char separator = ':';
  for (const auto& [key, value] : options_) {
    text.append(1, separator).append(key).append("=").append(value);
    separator = ',';
  }
  return text;
}

}  // namespace quarry
