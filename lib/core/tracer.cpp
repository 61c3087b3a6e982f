#include "core/tracer.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <system_error>

#include <quarry/error.hpp>

#include "core/registry.hpp"
#include "platform/stream_state.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace quarry::detail {
namespace {

bool write_all(int file, std::string_view text) noexcept {
  return ::write(file, text.data(), text.size()) == std::ssize(text);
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

Tracer::Tracer(std::string pattern, Device /*device*/)
    : path_(std::move(pattern)), host_legacy_(StreamAccess::state(Stream::legacy(Device::host()))) {
  for (auto at = path_.find("%p"); at != std::string::npos; at = path_.find("%p", at)) {
    path_.replace(at, 2, std::to_string(getpid()));
  }
  // Opening a pipe may block, so the registry is not locked meanwhile.
  const auto lock = lock_for_creation();
  const bool is_first = LockedRegistry()->trace_files.insert(path_).second;
  file_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (is_first ? O_TRUNC : 0),
               0666);
  if (file_ >= 0 && (lseek(file_, 0, SEEK_END) > 0 ||
                     write_all(file_, "Thread,Time,Action,Pointer,Size,Stream\n"))) {
    return;
  }
  const std::error_code cause(errno, std::generic_category());
  if (file_ >= 0) close(file_);
  if (is_first) LockedRegistry()->trace_files.erase(path_);
  throw InvalidArgument("cannot write the trace " + in_quotes(path_) + ": " + cause.message());
}

Tracer::~Tracer() { close(file_); }

void Tracer::write(const char* action, const void* pointer, std::size_t bytes, StreamRef stream,
                   const std::string* /*label*/) noexcept {
  if (has_failed_) return;
  const auto now = std::chrono::system_clock::now();
  const std::chrono::hh_mm_ss time(std::chrono::floor<std::chrono::microseconds>(now) -
                                   std::chrono::floor<std::chrono::days>(now));
  std::array<char, 160> row{};
  const int length = std::snprintf(
      row.data(), row.size(), "%d,%02ld:%02ld:%02ld.%06ld,%s,%p,%zu,%#" PRIx64 "\n", gettid(),
      time.hours().count(), time.minutes().count(), time.seconds().count(),
      time.subseconds().count(), action, pointer, bytes, stream_column(stream, host_legacy_));
  if (write_all(file_, {row.data(), static_cast<std::size_t>(length)})) return;
  if (!has_failed_.exchange(true)) {
    log_errors_by_default();
    log(Level::error, "the trace ", path_, " cannot be written any more, and ends here");
  }
}

}  // namespace quarry::detail
