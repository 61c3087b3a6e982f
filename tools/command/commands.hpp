#pragma once

#include <string>

#include "command/comparison.hpp"

namespace quarry::tools {

/// `quarry info`.
void run_info();

/// `quarry replay`. Returns whether every allocator got through the trace.
[[nodiscard]] bool run_replay(const ComparisonOptions& options, bool json);

/// `quarry report`. Returns whether every allocator got through the trace.
[[nodiscard]] bool run_report(const ComparisonOptions& options, const std::string& output);

}  // namespace quarry::tools
