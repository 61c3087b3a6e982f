#include "core/tracer.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <string_view>

#include "core/trace_file.hpp"
#include "platform/stream_state.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t longest_label = 1000;

/// Builds a row on the stack, ten times quicker than `snprintf`.
class Row {
 public:
  Row& text(std::string_view text) noexcept {
    end_ = std::ranges::copy(text, end_).out;
    return *this;
  }

  Row& number(std::uint64_t value, int base = 10) noexcept {
    end_ = std::to_chars(end_, characters_.end(), value, base).ptr;
    return *this;
  }

  /// The last `count` decimal digits of `value`.
  Row& digits(std::uint32_t value, int count) noexcept {
    for (int at = count; at-- > 0; value /= 10) end_[at] = static_cast<char>('0' + value % 10);
    end_ += count;
    return *this;
  }

  /// A user's text as one quoted field on one line. A spreadsheet may take what does not start with
  /// a letter for a formula or a number, so that gets an apostrophe in front.
  Row& label(std::string_view label) noexcept {
    if (label.empty()) return *this;
    const char first = static_cast<char>(label[0] | ('a' - 'A'));
    text(first >= 'a' && first <= 'z' ? "\"" : "\"'");
    for (const char each : label.substr(0, longest_label)) {
      if (each == '"') *end_++ = '"';
      *end_++ = static_cast<unsigned char>(each) < ' ' ? ' ' : each;
    }
    return text("\"");
  }

  [[nodiscard]] std::string_view view() const noexcept { return {characters_.data(), end_}; }

 private:
  std::array<char, 2 * longest_label + 200> characters_;
  char* end_ = characters_.data();
};

std::uint64_t thread_id() noexcept {
  [[gnu::tls_model("initial-exec")]] static thread_local long id = 0;
  [[gnu::tls_model("initial-exec")]] static thread_local unsigned forks = 0;
  if (id == 0 || forks != fork_count) id = syscall(SYS_gettid);
  forks = fork_count;
  return id;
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

Tracer::Tracer(std::string pattern, Device device)
    : host_legacy_(StreamAccess::state(Stream::legacy(Device::host()))),
      device_(device.is_host() ? "host" : std::to_string(device.ordinal())) {
  for (auto at = pattern.find("%p"); at != std::string::npos; at = pattern.find("%p", at)) {
    pattern.replace(at, 2, std::to_string(getpid()));
  }
  file_ = TraceFile::open(pattern, "Thread,Time,Action,Pointer,Size,Stream,Device,Label\n");
}

void Tracer::write(const char* action, const void* pointer, std::size_t bytes, StreamRef stream,
                   const std::string* label) noexcept {
  const auto now = std::chrono::system_clock::now();
  const std::chrono::hh_mm_ss time(std::chrono::floor<std::chrono::microseconds>(now) -
                                   std::chrono::floor<std::chrono::days>(now));
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const std::uint64_t handle = stream_column(stream, host_legacy_);

  Row row;
  row.number(thread_id()).text(",");
  row.digits(time.hours().count(), 2).text(":").digits(time.minutes().count(), 2).text(":");
  row.digits(time.seconds().count(), 2).text(".").digits(time.subseconds().count(), 6).text(",");
  row.text(action).text(",");
  address != 0 ? row.text("0x").number(address, 16) : row.text("(nil)");
  row.text(",").number(bytes).text(handle != 0 ? ",0x" : ",").number(handle, 16);
  row.text(",").text(device_).text(",");
  if (label != nullptr) row.label(*label);
  file_->append(row.text("\n").view());
}

}  // namespace quarry::detail
