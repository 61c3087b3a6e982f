#include "debug/trace_mapping.hpp"

#include <sys/file.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "debug/trace_row.hpp"
#include "debug/trace_writes.hpp"
#include "support/arithmetic.hpp"
#include "support/lazy.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t least_extension = 4 * kib;
constexpr std::size_t most_extension = mib;
static_assert(sizeof(RowBuffer) <= least_extension);

[[gnu::tls_model("initial-exec")]] thread_local MappedRows::Stretch* being_written = nullptr;
struct sigaction earlier_bus_action;

// Writing to a mapping faults if something else has shortened the file.
void on_bus_error(int signal, siginfo_t* info, void* context) {
  if (MappedRows::Stretch* stretch = being_written) {
    stretch->was_cut = 1;
    if (mmap(stretch->mapping.data(), stretch->mapping.size(), PROT_READ | PROT_WRITE,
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

void keep_stores_in_order() noexcept { std::atomic_signal_fence(std::memory_order_seq_cst); }

/// Copies a row so that, wherever the program is killed, what is there is whole or starts with '#'.
void copy_row(std::string_view row, MappedRows::Stretch& stretch, std::size_t offset) noexcept {
  constexpr std::size_t word = 8;  // Every row is longer.
  char* const target = &stretch.mapping[offset - stretch.offset];
  being_written = &stretch;
  keep_stores_in_order();
  target[0] = '#';
  for (std::size_t at = 1; keep_stores_in_order(), at < row.size(); at += word) {
    at = std::min(at, row.size() - word);  // The last word overlaps the one before.
    std::memcpy(target + at, &row[at], word);
  }
  target[0] = row[0];
  keep_stores_in_order();
  being_written = nullptr;
}

MappedRows::Stretch add_stretch(int file, std::size_t bytes) {
  if (!write_all(file, std::string(bytes, '\n'))) return {};
  const auto page = static_cast<std::size_t>(getpagesize());
  const auto end = static_cast<std::size_t>(lseek(file, 0, SEEK_CUR));
  const std::size_t start = end - bytes;
  // A row that did not fit into the last stretch may begin there.
  const std::size_t offset = excess_of(start, sizeof(RowBuffer)) / page * page;
  void* mapping = mmap(nullptr, end - offset, PROT_READ | PROT_WRITE, MAP_SHARED, file,
                       static_cast<off_t>(offset));
  if (mapping == MAP_FAILED) return {};
  madvise(mapping, end - offset, MADV_DONTFORK);  // It would keep the file locked in a child.
  MappedRows::Stretch stretch{{static_cast<char*>(mapping), end - offset}, offset, start};
  // Each page faults here, and not in a request.
  being_written = &stretch;
  for (std::size_t at = start; keep_stores_in_order(), at < end; at += page) {
    stretch.mapping[at - offset] = '\n';
  }
  being_written = nullptr;
  return stretch;
}

void unmap_stretch(const MappedRows::Stretch& stretch) noexcept {
  if (!stretch.mapping.empty()) munmap(stretch.mapping.data(), stretch.mapping.size());
}

}  // namespace

MappedRows::MappedRows(int file) : file_(file) {
  static constinit Lazy<int> installed;
  installed.get([] {
    struct sigaction action{};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &earlier_bus_action);
  });
}

MappedRows::~MappedRows() {
  if (next_stretch_.valid()) {
    attempt("extend a trace", [&] { unmap_stretch(go_on_in(next_stretch_.get())); });
  }
  if (stretch_.mapping.empty()) return;
  if (stretch_.was_cut == 0 && (flock(file_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)) {
    if (lseek(file_, 0, SEEK_END) == static_cast<off_t>(stretch_.end())) {
      std::ignore = ftruncate(file_, static_cast<off_t>(next_row_));
    }
    flock(file_, LOCK_SH | LOCK_NB);
  }
  unmap_stretch(stretch_);
}

void MappedRows::leave_to_parent() noexcept {
  abandon(next_stretch_);
  stretch_ = {};
}

// Returns the last stretch. The rows go on where they left off, unless another process has written
// in between.
MappedRows::Stretch MappedRows::go_on_in(const Stretch& next) noexcept {
  if (next.start != stretch_.end()) next_row_ = next.start;
  return std::exchange(stretch_, next);
}

void MappedRows::extend() {
  extended_by_ = std::clamp(2 * extended_by_, least_extension, most_extension);
  const Stretch last =
      go_on_in(next_stretch_.valid() ? next_stretch_.get() : add_stretch(file_, extended_by_));
  if (extended_by_ < most_extension || stretch_.mapping.empty()) return unmap_stretch(last);
  next_stretch_ = in_background([last, file = file_] {
    unmap_stretch(last);
    return add_stretch(file, most_extension);
  });
}

bool MappedRows::append(std::string_view row) noexcept {
  if (can_map_ && next_row_ + row.size() > stretch_.end()) {
    can_map_ = attempt("extend a trace", [&] { extend(); }) && !stretch_.mapping.empty();
  }
  if (!can_map_) return write_all(file_, row);  // Some file systems cannot map files.
  copy_row(row, stretch_, next_row_);
  next_row_ += row.size();
  return stretch_.was_cut == 0;
}

}  // namespace quarry::detail
