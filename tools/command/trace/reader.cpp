#include "command/trace/reader.hpp"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <limits>
#include <map>
#include <system_error>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "command/trace/cells.hpp"
#include "command/trace/encoding.hpp"
#include "command/trace/header.hpp"
#include "command/trace/process_marks.hpp"

namespace quarry::tools {
namespace {

constexpr std::size_t max_devices = 65535;  // Each process of a job has its own.
constexpr std::size_t max_streams = std::numeric_limits<std::uint16_t>::max();
constexpr std::uint64_t legacy_handle = 1;           // cudaStreamLegacy
constexpr std::uint64_t per_thread_handle = 2;       // cudaStreamPerThread
constexpr std::string_view before_process = " in ";  // As in the device "0 in 4711".
constexpr const char* second_log = "a second header begins another log; replay each on its own";

void check_size(std::size_t bytes) {
  if (bytes > max_log_bytes) throw TraceError("it is larger than the limit of 4 GiB; split it");
}

/// Turns the rows below the header into a trace.
class RowReader {
 public:
  explicit RowReader(LineReader& lines) : lines_(lines) {}

  Trace read(const std::string& wanted_device) && {
    auto [columns, line] = find_header(lines_);
    columns_ = columns;
    if (!line) line = lines_.next();
    for (; line; line = lines_.next()) read_line(*line);

    const auto chosen = choose_device(wanted_device);
    Trace trace = std::move(chosen->second.builder).finish();
    if (auto cut = marks_.describe_cut()) trace.warnings.push_back(*std::move(cut));
    for (const Warning& warning : warnings_) trace.warnings.push_back(warning.to_string());
    if (devices_.size() > 1 && wanted_device.empty()) {
      trace.warnings.push_back("the log has the devices " + device_names() + "; this is " +
                               excerpt(chosen->first) + ", and --logged-device chooses another");
    }
    trace.stream_names.assign(chosen->second.streams.size() + 1, "0");
    for (const auto& [key, stream] : chosen->second.streams) {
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

  /// The rows of one device.
  struct DeviceLog {
    TraceBuilder builder;
    double latest_time = 0;
    std::unordered_map<std::uint64_t, std::uint32_t> slots;  // Of the live blocks, by pointer.
    // By handle, and for the per-thread default stream by thread too.
    std::map<std::pair<std::uint64_t, std::string>, KnownStream> streams;
  };
  using Devices = std::map<std::string, DeviceLog, std::less<>>;

  [[nodiscard]] std::string device_names() const {
    std::string names;
    for (const auto& [name, log] : devices_) names += (names.empty() ? "" : ", ") + excerpt(name);
    return names;
  }

  /// Unless one is named, the GPU with the highest peak, or else the host. A name such as "0" is
  /// the first process's device if that has rows, and else the one with the highest peak.
  Devices::iterator choose_device(const std::string& wanted) {
    std::erase_if(devices_,
                  [](const auto& entry) { return entry.second.builder.peak_bytes() == 0; });
    if (devices_.empty()) throw TraceError("it holds no allocation");
    const std::string name = lower_case(wanted);
    if (!name.empty() && devices_.contains(name)) return devices_.find(name);
    const auto is_wanted = [&](const std::string& device) {
      return name.empty() || device.starts_with(name + std::string(before_process));
    };
    const auto best = std::ranges::max_element(devices_, {}, [&](const auto& entry) {
      return std::tuple(is_wanted(entry.first), !entry.first.starts_with("host"),
                        entry.second.builder.peak_bytes());
    });
    if (is_wanted(best->first)) return best;
    throw TraceError("it has no device " + excerpt(wanted) +
                     (devices_.contains("") ? ", as it names none" : ", only " + device_names()));
  }

  void read_line(std::string_view line) {
    split_cells(line, columns_.separator, cells_, columns_.label);
    if (cells_.empty()) return;
    // Quarry marks a row with '#' while it is writing it.
    const bool is_unfinished =
        line.starts_with('#') && line.find_first_not_of("0123456789", 1) == line.find(',');
    if (is_unfinished || (lines_.unterminated() && is_cut_off(line))) {
      warn("the log is cut off in the middle of this row, which is left out");
    } else if (is_another_loggers(line)) {
      warn("a line of other text is left out");
    } else {
      read_row();
    }
  }

  [[nodiscard]] bool is_another_loggers(std::string_view line) const {
    const bool is_row =
        cells_.size() >= columns_.needed() && kind_of(cells_[columns_.action]) != RowKind::unknown;
    return !is_row && !resembles_a_row(line);
  }

  /// A row may be cut in its last cell, and then ends in part of a handle, a device or a label.
  [[nodiscard]] bool is_cut_off(std::string_view line) const {
    if (cells_.size() < columns_.needed() || std::ranges::count(line, '"') % 2 == 1) return true;
    if (log_ != nullptr && !log_name_.empty() && columns_.device + 1 >= cells_.size() &&
        !line.ends_with(columns_.separator)) {
      return !devices_.contains(lower_case(optional_cell(columns_.device)));
    }
    const std::string_view cell = cells_[columns_.stream];
    if (columns_.stream + 1 != cells_.size() || parse_address(cell) == 0U) return false;
    const auto spelling = [](const auto& entry) { return std::string_view(entry.second.spelling); };
    const auto starts_so = [&](std::string_view whole) { return whole.starts_with(cell); };
    if (log_ != nullptr && std::ranges::any_of(log_->streams, starts_so, spelling)) {
      return std::ranges::find(log_->streams, cell, spelling) == log_->streams.end();
    }
    return cell == "0x" || starts_so("(nil)");
  }

  void read_row() {
    if (cells_.size() < columns_.needed() || cells_.size() > columns_.count) {
      fail("expected " + std::to_string(columns_.count) + " values, as in the header, but found " +
           std::to_string(cells_.size()) + ", starting with " + excerpt(cells_.front()));
    }
    const RowKind kind = kind_of(cells_[columns_.action]);
    if (kind == RowKind::failure) {
      return warn("an allocation that failed in the recorded program is left out");
    }
    if (kind == RowKind::header) {
      // Each process that writes to a pipe begins with a header, and names itself in its rows.
      if (marks_.empty()) fail(second_log);
      repeated_header_line_ = lines_.number();
      return;
    }
    if (kind == RowKind::unknown) {
      fail("the Action " + excerpt(cells_[columns_.action]) +
           " is not allocate, free or allocate failure");
    }
    const std::string_view device = optional_cell(columns_.device);
    if (device.empty() && cells_[columns_.size] == "0" &&
        marks_.note(kind, text_of(optional_cell(columns_.label)))) {
      return;
    }
    const std::size_t header_line = std::exchange(repeated_header_line_, 0);
    if (header_line != 0 && device.find(before_process) == std::string_view::npos) {
      throw TraceError(header_line, second_log);
    }
    switch_device(device);
    check_order(optional_cell(columns_.time));
    const std::uint64_t pointer = address(columns_.pointer, "Pointer");
    const std::size_t bytes = size();
    const std::uint16_t stream = stream_number();
    kind == RowKind::allocate ? allocate(pointer, bytes, stream) : free(pointer, bytes, stream);
  }

  [[nodiscard]] std::string_view optional_cell(std::size_t column) const {
    return column < cells_.size() ? cells_[column] : "";
  }

  void switch_device(std::string_view name) {
    if (log_ != nullptr && spells(name, log_name_)) return;
    log_name_ = lower_case(name);
    log_ = &devices_[log_name_];
    if (devices_.size() > max_devices) fail("the log has more than the limit of 65535 devices");
  }

  /// Threads may log slightly out of order, and a clock may wrap at the hour or the day.
  void check_order(std::string_view cell) {
    const std::optional<double> time = parse_time(cell);
    if (!time) return;
    const double back = std::fmod(std::exchange(log_->latest_time, *time) - *time, 3600);
    if (back > 0.15 && back < 1800) {
      warn(
          "the Time goes backwards, so the rows may have been sorted; they are played as they "
          "stand");
    }
  }

  void allocate(std::uint64_t pointer, std::size_t bytes, std::uint16_t stream) {
    if (bytes == 0) return;
    if (pointer == 0) fail("an allocation of " + std::to_string(bytes) + " bytes has no Pointer");
    const auto [entry, is_new] = log_->slots.try_emplace(pointer);
    if (!is_new) {
      warn("a block is allocated at the address of a live one, which is taken to be freed first");
      log_->builder.free(entry->second, log_->builder.block(entry->second).stream);
    }
    if (bytes > std::numeric_limits<std::size_t>::max() - log_->builder.live_bytes()) {
      fail("the live blocks add up to more than 2^64 bytes");
    }
    const std::string label = text_of(optional_cell(columns_.label));
    if (!is_utf8(label)) warn("a label is not in UTF-8, so some of its letters will be wrong");
    entry->second = log_->builder.allocate(bytes, stream, label);
  }

  void free(std::uint64_t pointer, std::size_t bytes, std::uint16_t stream) {
    const auto entry = log_->slots.find(pointer);
    if (entry == log_->slots.end()) {
      if (bytes != 0) warn("a free of a block that the log did not allocate is left out");
      return;
    }
    if (log_->builder.block(entry->second).bytes != bytes) {
      warn("a free names another size than its allocation, whose size is used");
    }
    log_->builder.free(entry->second, stream);
    log_->slots.erase(entry);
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
        log_->streams.try_emplace({handle, std::string(per_thread ? cells_[columns_.thread] : "")});
    if (is_new) {
      if (log_->streams.size() > max_streams)
        fail("the log has more than the limit of 65535 streams");
      entry->second = {static_cast<std::uint16_t>(log_->streams.size()),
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
  Columns columns_{};
  std::vector<std::string_view> cells_;
  ProcessMarks marks_;
  std::size_t repeated_header_line_ = 0;  // 0 once a row has followed it.
  Devices devices_;
  DeviceLog* log_ = nullptr;  // That of the latest row.
  std::string log_name_;
  std::vector<Warning> warnings_;
};

}  // namespace

Trace read_trace(std::istream& in, const std::string& device) {
  LineReader lines(in, check_size);
  return RowReader(lines).read(device);
}

Trace read_trace(const std::filesystem::path& file, const Progress& progress,
                 const std::string& device) try {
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
  return RowReader(lines).read(device);
} catch (const TraceError& error) {
  throw TraceError(file.string() + ": " + error.what());
}

}  // namespace quarry::tools
