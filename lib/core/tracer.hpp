#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include <quarry/stream.hpp>

namespace quarry::detail {

class TraceFile;

/// The `trace` option: writes each request as a row of RMM's log format, followed by its device and
/// its label. Allocators that name the same file share it. Thread-safe.
class Tracer {
 public:
  /// Throws `InvalidArgument` if `option` names no file that can be written.
  Tracer(const std::string& option, Device device);

  /// `label` is that of an allocation, or null.
  void write(const char* action, const void* pointer, std::size_t bytes, StreamRef stream,
             const std::string* label = nullptr) noexcept;

 private:
  const StreamState* host_legacy_;
  std::string device_;
  std::shared_ptr<TraceFile> file_;
};

}  // namespace quarry::detail
