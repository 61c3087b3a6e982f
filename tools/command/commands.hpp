#pragma once

#include <string>
#include <vector>

namespace quarry::tools {

struct ReplayOptions {
  std::string trace;
  std::string device = "0";
  std::vector<std::string> allocators;
  bool verify = false;
  bool json = false;
};

/// `quarry info`.
void run_info();

/// `quarry replay`. Returns whether every allocator got through the trace.
[[nodiscard]] bool run_replay(const ReplayOptions& options);

}  // namespace quarry::tools
