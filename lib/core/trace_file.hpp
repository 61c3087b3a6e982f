#pragma once

#include <csignal>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "support/biased_lock.hpp"

namespace quarry::detail {

/// A file of rows that loses none when its program is killed. Thread-safe.
///
/// A `write` for each row would cost 3 µs. So a regular file is extended with empty lines, which
/// are mapped into memory and overwritten with rows. What is left of them is cut off at the end.
class TraceFile {
 public:
  /// The process's one object for `pattern`, in which "%p" is the process ID, in a forked child
  /// too. Its first use empties the file, unless that is the process's own output or another
  /// process is tracing into it. An empty file gets `header`. Throws `InvalidArgument` on failure.
  [[nodiscard]] static std::shared_ptr<TraceFile> open(const std::string& pattern,
                                                       std::string_view header);

  /// `owner` is empty at the first use.
  TraceFile(const std::string& pattern, std::optional<int> owner, std::string_view header);
  ~TraceFile();

  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;

  /// Adds a line. If the file takes no more, that is logged once and the rest is dropped.
  void append(std::string_view row) noexcept;

  /// Whether the process with that ID adds its rows to those of another.
  [[nodiscard]] bool belongs_to_another(int process) const noexcept {
    return !is_per_process_ && process != owner_;
  }

  /// Cuts off the empty lines. Any later row is written on its own.
  void stop_mapping() noexcept;

 private:
  static void on_bus_error(int signal, siginfo_t* info, void* context);

  bool open_file();
  bool begin_file(bool empties);
  bool follow_fork() noexcept;
  void close_file() noexcept;
  bool extend(std::size_t bytes) noexcept;
  void unmap() noexcept;
  bool append_mapped(std::string_view row) noexcept;

  const std::string pattern_;
  const std::string header_;
  const bool is_per_process_;
  int owner_;
  std::string path_;
  BiasedLock lock_;
  int file_ = -1;
  unsigned opened_after_forks_ = 0;
  bool is_regular_ = false;
  bool is_mapped_ = false;
  volatile std::sig_atomic_t was_cut_ = 0;
  bool has_failed_ = false;

  std::span<char> mapping_;
  std::size_t mapping_offset_ = 0;  // Where it starts in the file.
  std::size_t used_ = 0;            // Of the mapping.
  std::size_t extended_by_ = 0;
};

}  // namespace quarry::detail
