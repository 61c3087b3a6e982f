#include "core/tracer.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cstring>
#include <string_view>

#include <quarry/error.hpp>

#include "core/trace_file.hpp"
#include "platform/stream_state.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t longest_label = 1000;

/// At most `most` bytes of `text`, without cutting a character of UTF-8 in two.
std::string_view first_bytes(std::string_view text, std::size_t most) noexcept {
  while (most != 0 && most < text.size() && (text[most] & 0xC0) == 0x80) --most;
  return text.substr(0, most);
}

/// Whether a spreadsheet takes `cell` for text, and not for a formula, a number, a date or a truth.
bool stays_text(std::string_view cell) noexcept {
  static constexpr std::array<std::string_view, 14> values{
      "january", "february",  "march",   "april",    "may",      "june", "july",
      "august",  "september", "october", "november", "december", "true", "false"};
  const auto lower = [](char c) { return static_cast<char>(c | ('a' - 'A')); };
  const auto is_letter = [&](char c) { return lower(c) >= 'a' && lower(c) <= 'z'; };
  const std::string_view word(cell.begin(), std::ranges::find_if_not(cell, is_letter));
  if (word.size() < 3) return !word.empty();
  return std::ranges::none_of(values, [&](std::string_view value) {
    // Comparing the first letter alone is quicker, and rules out most values.
    return lower(word[0]) == value[0] &&
           std::ranges::equal(word, value.substr(0, word.size()), {}, lower);
  });
}

/// Builds a row, ten times quicker than `snprintf`.
class Row {
 public:
  /// The characters are not a member, or `end_` would be read again after each one that is stored.
  explicit Row(char* characters) noexcept : start_(characters), end_(characters) {}

  Row& text(std::string_view text) noexcept {
    end_ += text.copy(end_, text.size());
    return *this;
  }

  Row& number(std::uint64_t value, int base = 10) noexcept {
    constexpr int most_digits = 20;
    end_ = std::to_chars(end_, end_ + most_digits, value, base).ptr;
    return *this;
  }

  /// The last `count` decimal digits of `value`.
  Row& digits(std::uint32_t value, int count) noexcept {
    for (int at = count; at-- > 0; value /= 10) end_[at] = static_cast<char>('0' + value % 10);
    end_ += count;
    return *this;
  }

  /// A user's text as one quoted field on one line. Many spreadsheets start a new cell at each
  /// semicolon, so each part gets an apostrophe in front unless it is sure to stay text.
  Row& label(std::string_view label) noexcept {
    if (label.empty()) return *this;
    label = first_bytes(label, longest_label);
    text("\"");
    for (std::size_t at = 0; at < label.size(); ++at) {
      if ((at == 0 || label[at - 1] == ';') && !stays_text(label.substr(at))) text("'");
      if (label[at] == '"') text("\"");
      *end_++ = static_cast<unsigned char>(label[at]) < ' ' ? ' ' : label[at];
    }
    return text("\"");
  }

  [[nodiscard]] std::string_view view() const noexcept { return {start_, end_}; }

 private:
  char* start_;
  char* end_;
};

/// What all rows of a thread have in common for a second.
struct Writer {
  std::chrono::sys_seconds second{};
  unsigned forks = 0;
  pid_t process = 0;
  std::array<char, 24> row_start{};  ///< Such as "4711,09:30:05."
  std::size_t row_start_size = 0;
};

[[gnu::noinline]] Writer make_writer(std::chrono::sys_seconds second) noexcept {
  const std::chrono::hh_mm_ss time(second - std::chrono::floor<std::chrono::days>(second));
  Writer writer{second, fork_count, getpid()};
  Row row(writer.row_start.data());
  row.number(syscall(SYS_gettid)).text(",").digits(time.hours().count(), 2).text(":");
  row.digits(time.minutes().count(), 2).text(":").digits(time.seconds().count(), 2).text(".");
  writer.row_start_size = row.view().size();
  return writer;
}

const Writer& this_writer(std::chrono::sys_seconds second) noexcept {
  [[gnu::tls_model("initial-exec")]] static thread_local Writer writer;
  if (writer.second != second || writer.forks != fork_count) writer = make_writer(second);
  return writer;
}

/// `option` as a path. Throws if it is more likely a slip than the name of a file.
std::string path_in(const std::string& option) {
  const auto bad = [&](const char* why) {
    return InvalidArgument("the option trace: " + in_quotes(option) + why);
  };
  const std::string lower = lower_case(option);
  if (lower == "on" || lower == "off") throw bad(" is not a file; write trace=run.csv");
  for (const std::string_view other : {"limit=", "initial=", "check", "poison"}) {
    const std::size_t at = lower.rfind(other);
    if (at != std::string::npos && at != 0 && std::strchr(";: ", lower[at - 1]) != nullptr &&
        (other.ends_with('=') || lower.ends_with(other))) {
      throw bad(" runs into the next option; separate them with a comma");
    }
  }
  if (option.starts_with("~/")) throw bad(" has a ~ that the shell did not expand; write $HOME");
  return option;
}

/// The handle, as RMM writes it. Streams of the host device have none, and go by their key, which
/// must not be taken for the small handle of a default stream.
std::uint64_t stream_column(StreamRef stream, const StreamState* host_legacy) noexcept {
  const StreamState* state = StreamAccess::state(stream);
  if (stream.get() == CU_STREAM_LEGACY || state == host_legacy) return 0;
  if (stream.get() == nullptr) return 0x100 + (state->key() & 0xFFFFFFFFU);
  return reinterpret_cast<std::uintptr_t>(stream.get());
}

}  // namespace

Tracer::Tracer(const std::string& option, Device device)
    : host_legacy_(StreamAccess::state(Stream::legacy(Device::host()))),
      device_(device.is_host() ? "host" : std::to_string(device.ordinal())),
      file_(TraceFile::open(path_in(option),
                            "Thread,Time,Action,Pointer,Size,Stream,Device,Label\n")) {}

// Inlining lets each number's base be a constant. `make_writer` is rare, and stays out of line.
[[gnu::flatten]] void Tracer::write(const char* action, const void* pointer, std::size_t bytes,
                                    StreamRef stream, const std::string* label) noexcept {
  const auto now = std::chrono::system_clock::now();
  const auto second = std::chrono::floor<std::chrono::seconds>(now);
  const Writer& writer = this_writer(second);
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const std::uint64_t handle = stream_column(stream, host_legacy_);

  std::array<char, 3 * longest_label + 200> characters;
  Row row(characters.data());
  row.text({writer.row_start.data(), writer.row_start_size});
  row.digits((now - second) / std::chrono::microseconds(1), 6).text(",");
  row.text(action).text(",");
  address != 0 ? row.text("0x").number(address, 16) : row.text("(nil)");
  row.text(",").number(bytes).text(handle != 0 ? ",0x" : ",").number(handle, 16);
  row.text(",").text(device_);
  // Two processes can have a block at the same address, so each counts as a device of its own.
  if (file_->belongs_to_another(writer.process)) row.text(" in ").number(writer.process);
  row.text(",");
  if (label != nullptr) row.label(*label);
  file_->append(row.text("\n").view());
}

}  // namespace quarry::detail
