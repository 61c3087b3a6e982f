#include "debug/trace_cap.hpp"

#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cstdint>

#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

/// A file may grow by this much between two looks at it, since it is extended ahead of its rows.
constexpr std::size_t unseen_growth = 4 * mib;

std::size_t free_bytes_beside(int file) noexcept {
  struct statvfs disk{};
  const bool is_known = fstatvfs(file, &disk) == 0 && disk.f_blocks != 0;
  return is_known ? disk.f_bavail * disk.f_frsize : SIZE_MAX;
}

}  // namespace

const char* TraceCap::make_room(int file, std::size_t bytes) noexcept {
  if (bytes < bytes_until_look_) {
    bytes_until_look_ -= bytes;
    return nullptr;
  }
  struct stat status{};
  bytes_until_look_ = SIZE_MAX;
  if (fstat(file, &status) != 0 || !S_ISREG(status.st_mode)) return nullptr;
  const std::size_t size = static_cast<std::size_t>(status.st_size) + bytes;
  const std::size_t free = free_bytes_beside(file);
  if (size + unseen_growth > limit_) return "has reached its trace_limit";
  if (free < std::min(size, kib * mib)) return "is on a disk that is nearly full";

  const std::size_t cap = std::min(limit_ - unseen_growth, free / 4);
  room_ = excess_of(cap, size);
  must_thin_ = must_thin_ || size > std::min(limit_ / 2, free / 8);
  // The job's other processes, and the program's own files, use up the room too.
  bytes_until_look_ = std::clamp(room_ / 128, 4 * kib, 16 * mib);
  return nullptr;
}

std::optional<std::string> TraceCap::lines_for(const TraceRow& row) {
  auto found = by_device_.find(row.device);
  if (found == by_device_.end()) found = by_device_.emplace(row.device, Usage()).first;
  Usage& usage = found->second;
  std::optional<std::string> lines;
  if (must_thin_) lines = thin(row, usage);
  const auto bytes = static_cast<std::int64_t>(row.pointer != nullptr ? row.bytes : 0);
  usage.live_bytes += row.action == "free" ? -bytes : bytes;
  if (!must_thin_) usage.note_written();
  return lines;
}

void TraceCap::leave_rows_to_parent() {
  const std::size_t limit = limit_;
  *this = {};
  limit_ = limit;
}

std::string TraceCap::thin(const TraceRow& row, const Usage& usage) {
  std::string lines = std::exchange(is_thinned_, true) ? "" : thinning_mark();
  const bool is_free = row.action == "free";
  const bool is_allocation = row.action == "allocate";
  // A program that leaks has a new peak in every step, so only one that is 1% higher counts.
  const bool ends_a_peak =
      is_free && usage.live_bytes > usage.written_peak + (usage.written_peak / 100);
  const bool is_due = room_ != 0 && Clock::now() > next_census_;
  if (ends_a_peak || is_due || !(is_free || is_allocation)) lines += take_census();

  std::pair key(row.pointer, std::string(row.device));
  // A row with no block is a note.
  if (is_allocation && row.pointer != nullptr) {
    held_.insert_or_assign(std::move(key), HeldRow{held_so_far_++, row, std::string(row.label)});
  } else if (held_.erase(key) == 0) {
    RowBuffer buffer;
    lines += format_row(row, buffer);
  }
  return lines;
}

std::string TraceCap::take_census() {
  std::map<std::uint64_t, TraceRow> in_order;
  for (const auto& [key, held] : held_) {
    TraceRow& row = in_order[held.number] = held.row;
    row.device = key.second;
    row.label = held.label;
  }
  std::string lines;
  RowBuffer buffer;
  for (const auto& [number, row] : in_order) lines += format_row(row, buffer);
  held_.clear();
  for (auto& [device, usage] : by_device_) usage.note_written();

  // The pace is one at which the room would last for as long again as the run so far, and an hour
  // more. So it never runs out. Each of these rows will have a free too.
  const Clock::time_point now = Clock::now();
  const double share = static_cast<double>(2 * lines.size()) / static_cast<double>(room_ + 1);
  const auto pause = (now - begun_ + std::chrono::hours(1)) * std::min(share, 1.0);
  next_census_ = now + std::chrono::seconds(1) + std::chrono::floor<Clock::duration>(pause);
  return lines;
}

}  // namespace quarry::detail
