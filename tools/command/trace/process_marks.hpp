#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "command/trace/header.hpp"

namespace quarry::tools {

/// Quarry puts each process's rows between two marks: the allocation and the free of 0 bytes. This
/// finds the processes that lack the second. RMM's logs, and Quarry's older ones, have no marks.
class ProcessMarks {
 public:
  /// Takes a row of 0 bytes. Returns whether it is a mark.
  bool note(RowKind kind, std::string_view label) {
    constexpr std::string_view prefix = "Quarry's trace of process ";
    if (!label.starts_with(prefix)) return false;
    label.remove_prefix(prefix.size());
    const std::string process(label.substr(0, label.find_first_not_of("0123456789")));
    missing_ends_[process] += kind == RowKind::allocate ? 1 : -1;
    return true;
  }

  [[nodiscard]] bool empty() const { return missing_ends_.empty(); }

  /// A warning, if the rows of any process are cut off.
  [[nodiscard]] std::optional<std::string> describe_cut() const {
    std::string processes;
    for (const auto& [process, missing] : missing_ends_) {
      if (missing > 0) processes += (processes.empty() ? "process " : ", process ") + process;
    }
    if (processes.empty()) return std::nullopt;
    return "the log is cut off: it lacks the end of " + processes +
           ", as after a kill, a crash, _exit or a full disk, or while the program runs";
  }

 private:
  std::map<std::string, long> missing_ends_;  // By process ID.
};

}  // namespace quarry::tools
