#pragma once

#include <unistd.h>

#include <iostream>
#include <string>
#include <string_view>

#include "command/common/progress.hpp"

namespace quarry::tools {

/// Shows a job's progress on one line of standard error, if that is a terminal, and erases the line
/// at the end of the scope.
class StatusLine {
 public:
  explicit StatusLine(std::string job) : job_(std::move(job)) {}
  ~StatusLine() { show(""); }

  StatusLine(const StatusLine&) = delete;
  StatusLine& operator=(const StatusLine&) = delete;

  [[nodiscard]] Progress progress() {
    return [this](std::string_view stage, double fraction) {
      const auto percent = static_cast<int>(fraction * 100);
      show(job_ + ": " + std::string(stage) + ' ' + std::to_string(percent) + '%');
    };
  }

 private:
  void show(const std::string& text) {
    if (!on_terminal_ || text == shown_) return;
    shown_ = text;
    std::cerr << "\r\033[K" + text;
  }

  std::string job_;
  std::string shown_;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
};

}  // namespace quarry::tools
