#pragma once

#include <string>
#include <vector>

#include <quarry/device.hpp>

#include "command/trace/trace.hpp"

namespace quarry::tools {

/// The arguments that `replay` and `report` share.
struct ComparisonOptions {
  std::string trace;
  std::string device = "0";
  std::string logged_device;
  std::vector<std::string> allocators;
  bool verify = false;
};

/// A log and the allocators to play it on, checked before any of them is measured.
struct Comparison {
  /// Reads the log, and prints its warnings.
  explicit Comparison(const ComparisonOptions& options);

  Device device;
  std::vector<std::string> specs;
  Trace trace;
};

/// Throws if `output`, which `writer` names, is the file `log` under any name.
void protect_log(const std::string& log, const std::string& output, const std::string& writer);

}  // namespace quarry::tools
