#include "command/trace/reader.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <limits>
#include <map>
#include <system_error>
#include <unordered_map>
#include <utility>

#include "command/trace/cells.hpp"
#include "command/trace/lines.hpp"

namespace quarry::tools {
namespace {

constexpr std::size_t max_title_lines = 100;
constexpr std::size_t max_streams = std::numeric_limits<std::uint16_t>::max();
constexpr std::uint64_t legacy_handle = 1;      // cudaStreamLegacy
constexpr std::uint64_t per_thread_handle = 2;  // cudaStreamPerThread

void check_size(std::size_t bytes) {
  if (bytes > max_log_bytes) throw TraceError("it is larger than the limit of 4 GiB; split it");
}

/// Where the header puts each column.
struct Columns {
  char separator;
  std::size_t count;
  std::size_t action;
  std::size_t pointer;
  std::size_t size;
  std::size_t stream;
  std::size_t thread;  // These two are `count` if there is none.
  std::size_t time;

  [[nodiscard]] std::size_t needed() const { return std::max({action, pointer, size, stream}) + 1; }
};

/// Empty if the line is not the header. If it lacks just one column, `missing_column` says which.
std::optional<Columns> parse_header(std::string_view line, char separator,
                                    std::string& missing_column) {
  std::vector<std::string_view> cells;
  split_cells(line, separator, cells);
  const auto index = [&](std::string_view name) -> std::size_t {
    return std::ranges::find_if(cells, [&](auto cell) { return spells(cell, name); }) -
           cells.begin();
  };
  std::vector<std::string> missing;
  for (const char* name : {"Action", "Pointer", "Size", "Stream"}) {
    if (index(name) == cells.size()) missing.emplace_back(name);
  }
  if (missing.size() == 1) missing_column = missing.front();
  if (!missing.empty()) return std::nullopt;
  return Columns{separator,     cells.size(),    index("Action"), index("Pointer"),
                 index("Size"), index("Stream"), index("Thread"), index("Time")};
}

Columns find_header(LineReader& lines) {
  std::optional<TraceError> header_error;
  while (const auto line = lines.next()) {
    std::string missing_column;
    for (const char separator : {',', ';', '\t'}) {
      if (const auto columns = parse_header(*line, separator, missing_column)) return *columns;
    }
    if (!missing_column.empty())
      header_error.emplace(lines.number(), "the header has no column " + missing_column);
    if (lines.number() == max_title_lines) break;
  }
  if (header_error) throw TraceError(*header_error);
  if (lines.number() == 0) throw TraceError("it is empty");
  throw TraceError(
      "it does not start with the header of an RMM log, Thread,Time,Action,Pointer,Size,Stream "
      "(a workbook must be saved as CSV, and an archive unpacked)");
}

/// Turns the rows below the header into a trace.
class RowReader {
 public:
  explicit RowReader(LineReader& lines) : lines_(lines), columns_(find_header(lines)) {}

  Trace read() && {
    while (const auto line = lines_.next()) {
      split_cells(*line, columns_.separator, cells_);
      if (cells_.empty()) continue;
      if (lines_.unterminated() && is_cut_off()) {
        warn("the log is cut off in the middle of this row, which is left out");
      } else {
        read_row();
      }
    }
    Trace trace = std::move(builder_).finish();
    if (trace.events.empty()) throw TraceError("it holds no allocation");
    for (const Warning& warning : warnings_) trace.warnings.push_back(warning.to_string());
    trace.stream_names.assign(streams_.size() + 1, "0");
    for (const auto& [key, stream] : streams_) {
      const std::string& thread = key.second;
      trace.stream_names[stream.number] = stream.spelling + (thread.empty() ? "" : " of " + thread);
    }
    return trace;
  }

 private:
  struct Warning {
    std::string_view text;
    std::size_t first_line;
    std::size_t others = 0;

    [[nodiscard]] std::string to_string() const {
      const std::string more = others > 0 ? " and " + std::to_string(others) + " more" : "";
      return "line " + std::to_string(first_line) + more + ": " + std::string(text);
    }
  };

  struct KnownStream {
    std::uint16_t number;
    std::string spelling;
  };

  /// A row may be cut in its last cell, and then ends in part of a stream's handle.
  [[nodiscard]] bool is_cut_off() const {
    if (cells_.size() < columns_.needed()) return true;
    const std::string_view cell = cells_[columns_.stream];
    if (columns_.stream + 1 != cells_.size() || parse_address(cell) == 0U) return false;
    const auto spelling = [](const auto& entry) { return std::string_view(entry.second.spelling); };
    if (std::ranges::find(streams_, cell, spelling) != streams_.end()) return false;
    const auto starts_so = [&](std::string_view whole) { return whole.starts_with(cell); };
    return cell == "0x" || starts_so("(nil)") || std::ranges::any_of(streams_, starts_so, spelling);
  }

  void read_row() {
    if (cells_.size() < columns_.needed() || cells_.size() > columns_.count) {
      fail("expected " + std::to_string(columns_.count) + " values, as in the header, but found " +
           std::to_string(cells_.size()) + ", starting with " + excerpt(cells_.front()));
    }
    const std::string_view action = cells_[columns_.action];
    if (spells(action, "allocate failure")) {
      warn("an allocation that failed in the recorded program is left out");
      return;
    }
    if (spells(action, "Action"))
      fail("a second header begins another log; replay each on its own");
    if (columns_.time < cells_.size()) check_order(cells_[columns_.time]);
    const bool allocates = spells(action, "allocate");
    if (!allocates && !spells(action, "free")) {
      fail("the Action " + excerpt(action) + " is not allocate, free or allocate failure");
    }

    const std::uint64_t pointer = address(columns_.pointer, "Pointer");
    const std::size_t bytes = size();
    const std::uint16_t stream = stream_number();
    if (allocates) {
      allocate(pointer, bytes, stream);
    } else {
      free(pointer, bytes, stream);
    }
  }

  /// Threads may log slightly out of order, and a clock may wrap at the hour or the day.
  void check_order(std::string_view cell) {
    const std::optional<double> time = parse_time(cell);
    if (!time) return;
    const double back = std::fmod(std::exchange(latest_time_, *time) - *time, 3600);
    if (back > 0.15 && back < 1800) {
      warn(
          "the Time goes backwards, so the rows may have been sorted; they are played as they "
          "stand");
    }
  }

  void allocate(std::uint64_t pointer, std::size_t bytes, std::uint16_t stream) {
    if (bytes == 0) return;
    if (pointer == 0) fail("an allocation of " + std::to_string(bytes) + " bytes has no Pointer");
    const auto [entry, is_new] = slots_.try_emplace(pointer);
    if (!is_new) {
      warn("a block is allocated at the address of a live one, which is taken to be freed first");
      builder_.free(entry->second, builder_.block(entry->second).stream);
    }
    if (bytes > std::numeric_limits<std::size_t>::max() - builder_.live_bytes()) {
      fail("the live blocks add up to more than 2^64 bytes");
    }
    entry->second = builder_.allocate(bytes, stream);
  }

  void free(std::uint64_t pointer, std::size_t bytes, std::uint16_t stream) {
    const auto entry = slots_.find(pointer);
    if (entry == slots_.end()) {
      if (bytes != 0) warn("a free of a block that the log did not allocate is left out");
      return;
    }
    if (builder_.block(entry->second).bytes != bytes) {
      warn("a free names another size than its allocation, whose size is used");
    }
    builder_.free(entry->second, stream);
    slots_.erase(entry);
  }

  std::size_t size() {
    const std::string_view cell = cells_[columns_.size];
    const auto bytes = parse_whole(cell);
    if (!bytes) {
      fail("the Size " + excerpt(cell) +
           " is not a whole number of bytes in plain digits, with no unit or thousands separator");
    }
    if (std::ranges::any_of(cell, [](char c) { return c == 'e' || c == 'E'; })) {
      warn("a size is in exponent notation, so a spreadsheet may have rounded it");
    }
    return *bytes;
  }

  [[nodiscard]] std::uint64_t address(std::size_t column, const char* name) const {
    if (const auto value = parse_address(cells_[column])) return *value;
    fail(std::string("the ") + name + ' ' + excerpt(cells_[column]) +
         " is not a hexadecimal address such as 0x7f3a00");
  }

  std::uint16_t stream_number() {
    const std::uint64_t handle = address(columns_.stream, "Stream");
    if (handle <= legacy_handle) return 0;
    const bool per_thread = handle == per_thread_handle && columns_.thread < cells_.size();
    const auto [entry, is_new] =
        streams_.try_emplace({handle, std::string(per_thread ? cells_[columns_.thread] : "")});
    if (is_new) {
      if (streams_.size() > max_streams) fail("the log has more than the limit of 65535 streams");
      entry->second = {static_cast<std::uint16_t>(streams_.size()),
                       std::string(cells_[columns_.stream])};
    }
    return entry->second.number;
  }

  /// `text` is a literal.
  void warn(std::string_view text) {
    const auto earlier = std::ranges::find(warnings_, text, &Warning::text);
    if (earlier == warnings_.end()) {
      warnings_.push_back({text, lines_.number()});
    } else {
      ++earlier->others;
    }
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw TraceError(lines_.number(), cause);
  }

  LineReader& lines_;
  Columns columns_;
  std::vector<std::string_view> cells_;
  double latest_time_ = 0;
  TraceBuilder builder_;
  std::unordered_map<std::uint64_t, std::uint32_t> slots_;  // Of the live blocks, by pointer.
  // By handle, and for the per-thread default stream by thread too.
  std::map<std::pair<std::uint64_t, std::string>, KnownStream> streams_;
  std::vector<Warning> warnings_;
};

}  // namespace

Trace read_trace(std::istream& in) {
  LineReader lines(in, check_size);
  return RowReader(lines).read();
}

Trace read_trace(const std::filesystem::path& file, const Progress& progress) try {
  if (is_directory(file)) throw TraceError("it is a folder, not a log");
  std::ifstream in(file, std::ios::binary);
  if (!in) throw TraceError(std::generic_category().message(errno));
  // A pipe's size is known only as it is read.
  const std::size_t total = is_regular_file(file) ? file_size(file) : max_log_bytes;
  check_size(total);
  LineReader lines(in, [&](std::size_t bytes) {
    check_size(bytes);
    progress("reading", static_cast<double>(bytes) / static_cast<double>(std::max(total, 1UL)));
  });
  return RowReader(lines).read();
} catch (const TraceError& error) {
  throw TraceError(file.string() + ": " + error.what());
}

}  // namespace quarry::tools
