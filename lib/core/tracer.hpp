#pragma once

#include <atomic>
#include <cstddef>
#include <string>

#include <quarry/stream.hpp>

namespace quarry::detail {

/// The `trace` option: writes each request to a file in RMM's log format. Thread-safe.
///
/// A row is one unbuffered, appending write. So a crash loses nothing, a forked child repeats
/// nothing, and allocators that name the same file share it.
class Tracer {
 public:
  /// Opens `pattern` with each "%p" replaced by the process ID. The process's first use of a file
  /// empties it. Throws `InvalidArgument` if it cannot be written.
  Tracer(std::string pattern, Device device);
  ~Tracer();

  /// `label` is that of an allocation, or null.
  void write(const char* action, const void* pointer, std::size_t bytes, StreamRef stream,
             const std::string* label = nullptr) noexcept;

 private:
  std::string path_;
  const StreamState* host_legacy_;
  int file_ = -1;
  std::atomic<bool> has_failed_{false};
};

}  // namespace quarry::detail
