#include "core/trace_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <system_error>
#include <vector>

#include <quarry/error.hpp>

#include "core/registry.hpp"
#include "platform/epoch.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"
#include "support/text.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t least_extension = 4 * kib;
constexpr std::size_t most_extension = 256 * kib;

/// The file whose mapping this thread is writing to.
[[gnu::tls_model("initial-exec")]] thread_local TraceFile* being_written = nullptr;
struct sigaction earlier_bus_action;

/// Writes all of `text`. A pipe without a reader, or `ulimit -f`, is a failure and not a signal.
bool write_all(int file, std::string_view text) noexcept {
  sigset_t signals;
  sigset_t before;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  while (!text.empty()) {
    const ssize_t written = write(file, text.data(), text.size());
    if (written <= 0 && errno != EINTR) break;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
  const int cause = errno;
  const timespec no_time{};
  if (!text.empty()) sigtimedwait(&signals, nullptr, &no_time);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  errno = cause;
  return text.empty();
}

/// Copies a row so that, wherever the program is killed, what is there is whole or starts with '#'.
void copy_row(char* target, std::string_view row) noexcept {
  constexpr std::size_t word = 8;
  const auto in_order = [] { std::atomic_signal_fence(std::memory_order_seq_cst); };
  target[0] = '#';
  std::size_t at = 1;
  for (; in_order(), at + word <= row.size(); at += word) std::memcpy(target + at, &row[at], word);
  for (; in_order(), at < row.size(); ++at) target[at] = row[at];
  target[0] = row[0];
}

std::string with_process_id(std::string pattern) {
  for (auto at = pattern.find("%p"); at != std::string::npos; at = pattern.find("%p", at)) {
    pattern.replace(at, 2, std::to_string(getpid()));
  }
  return pattern;
}

/// The descriptor of the standard output or error, if it writes to `file`; or else -1.
int own_output_to(const struct stat& file) noexcept {
  for (const int output : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat status{};
    if (fstat(output, &status) == 0 && status.st_dev == file.st_dev && status.st_ino == file.st_ino)
      return output;
  }
  return -1;
}

[[gnu::destructor]] void stop_mapping_at_exit() {
  attempt("finish the traces", [] {
    std::vector<std::shared_ptr<TraceFile>> files;
    for (const LockedRegistry registry; const auto& [path, known] : registry->trace_files) {
      files.emplace_back() = known.file.lock();
    }
    for (const auto& file : files) {
      if (file != nullptr) file->stop_mapping();
    }
  });
}

}  // namespace

std::shared_ptr<TraceFile> TraceFile::open(const std::string& pattern, std::string_view header) {
  // Opening a pipe may block, so the registry is not locked meanwhile.
  const auto lock = lock_for_creation();
  const std::string key = std::filesystem::absolute(pattern).lexically_normal();
  std::optional<int> owner;
  if (const LockedRegistry registry; registry->trace_files.contains(key)) {
    const KnownTrace& known = registry->trace_files[key];
    if (auto file = known.file.lock()) return file;
    owner = known.owner;
  }
  auto file = std::make_shared<TraceFile>(pattern, owner, header);
  LockedRegistry()->trace_files[key] = {file, file->owner_};
  return file;
}

TraceFile::TraceFile(const std::string& pattern, std::optional<int> owner, std::string_view header)
    : pattern_(std::filesystem::absolute(pattern)),
      header_(header),
      is_per_process_(with_process_id(pattern) != pattern),
      owner_(owner.value_or(getpid())) {
  Rollback close([&] { close_file(); });
  if (open_file() && begin_file(!owner)) {
    close.commit();
    return;
  }
  const std::error_code cause(errno, std::generic_category());
  throw InvalidArgument("cannot write the trace " + in_quotes(path_) + ": " + cause.message());
}

TraceFile::~TraceFile() {
  stop_mapping();
  close_file();
}

bool TraceFile::begin_file(bool empties) {
  if (is_mapped_ && empties) {
    // Each tracing process holds a shared lock. A file system without locks counts as free.
    const bool is_in_use = flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (is_in_use) owner_ = 0;
    if (!is_in_use && ftruncate(file_, 0) != 0) return false;
  }
  const bool has_header = lseek(file_, 0, SEEK_END) > 0 || write_all(file_, header_);
  if (has_header && is_mapped_) flock(file_, LOCK_SH);
  return has_header;
}

bool TraceFile::follow_fork() noexcept {
  unmap();  // It is the parent's part of the file.
  bool is_open = false;
  attempt("open a trace again", [&] { is_open = open_file() && begin_file(is_per_process_); });
  return is_open;
}

bool TraceFile::open_file() {
  path_ = is_per_process_ ? with_process_id(pattern_) : pattern_;
  struct stat status{};
  const bool exists = stat(path_.c_str(), &status) == 0;
  const int output = exists ? own_output_to(status) : -1;
  is_mapped_ = is_regular_ = !exists || (S_ISREG(status.st_mode) && output < 0);
  const int access = is_mapped_ ? O_RDWR : O_WRONLY;
  file_ = output >= 0 ? fcntl(output, F_DUPFD_CLOEXEC, 0)
                      : ::open(path_.c_str(), access | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  opened_after_forks_ = fork_count;
  if (file_ < 0 || !is_mapped_) return file_ >= 0;

  [[maybe_unused]] static const int installed = [] {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &earlier_bus_action);
  }();
  flock(file_, LOCK_SH);
  LockedRegistry()->closed_in_child.insert(file_);
  return true;
}

void TraceFile::close_file() noexcept {
  if (file_ < 0 || (is_regular_ && opened_after_forks_ != fork_count)) return;
  LockedRegistry()->closed_in_child.erase(file_);
  close(file_);
}

// Writing to the mapping faults if something else has shortened the file.
void TraceFile::on_bus_error(int signal, siginfo_t* info, void* context) {
  if (TraceFile* file = being_written) {
    file->was_cut_ = 1;
    if (mmap(file->mapping_.data(), file->mapping_.size(), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
      return;
    }
  }
  if ((earlier_bus_action.sa_flags & SA_SIGINFO) != 0) {
    return earlier_bus_action.sa_sigaction(signal, info, context);
  }
  sigaction(SIGBUS, &earlier_bus_action, nullptr);
  std::ignore = raise(SIGBUS);
}

bool TraceFile::extend(std::size_t bytes) noexcept {
  extended_by_ = std::clamp(2 * extended_by_, least_extension, most_extension);
  bytes = std::max(bytes, extended_by_);
  bool is_written = false;
  attempt("extend a trace", [&] { is_written = write_all(file_, std::string(bytes, '\n')); });
  if (!is_written) return false;
  const auto end = static_cast<std::size_t>(lseek(file_, 0, SEEK_CUR));
  // The rows go on where they left off, unless another process has written in between.
  const bool adjoins = !mapping_.empty() && mapping_offset_ + mapping_.size() == end - bytes;
  const std::size_t next_row = adjoins ? mapping_offset_ + used_ : end - bytes;
  unmap();
  mapping_offset_ = next_row - next_row % static_cast<std::size_t>(getpagesize());
  void* start = mmap(nullptr, end - mapping_offset_, PROT_READ | PROT_WRITE, MAP_SHARED, file_,
                     static_cast<off_t>(mapping_offset_));
  if (start == MAP_FAILED) return false;
  mapping_ = {static_cast<char*>(start), end - mapping_offset_};
  used_ = next_row - mapping_offset_;
  constexpr int populate_for_writing = 23;  // MADV_POPULATE_WRITE, of Linux 5.14. It saves faults.
  madvise(start, mapping_.size(), populate_for_writing);
  return true;
}

void TraceFile::unmap() noexcept {
  if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
  mapping_ = {};
  used_ = 0;
}

bool TraceFile::append_mapped(std::string_view row) noexcept {
  if (used_ + row.size() > mapping_.size() && !extend(row.size())) {
    is_mapped_ = false;  // The file system may be one that cannot map files.
    return write_all(file_, row);
  }
  being_written = this;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  copy_row(&mapping_[used_], row);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  being_written = nullptr;
  used_ += row.size();
  return was_cut_ == 0;
}

void TraceFile::append(std::string_view row) noexcept {
  const BiasedLock::Guard guard(lock_);
  if (has_failed_) return;
  const bool has_forked = opened_after_forks_ != fork_count.load(std::memory_order_relaxed);
  const bool is_open = !is_regular_ || !has_forked || follow_fork();
  if (is_open && (is_mapped_ ? append_mapped(row) : write_all(file_, row))) return;
  has_failed_ = true;
  log_errors_by_default();
  log(Level::error, "the trace ", path_, " cannot be written any more, and ends here");
}

void TraceFile::stop_mapping() noexcept {
  const std::scoped_lock lock(lock_);
  is_mapped_ = false;
  if (!mapping_.empty() && opened_after_forks_ == fork_count && was_cut_ == 0 &&
      (flock(file_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
      lseek(file_, 0, SEEK_END) == static_cast<off_t>(mapping_offset_ + mapping_.size())) {
    std::ignore = ftruncate(file_, static_cast<off_t>(mapping_offset_ + used_));
  }
  unmap();
}

}  // namespace quarry::detail
