#pragma once

#include <functional>
#include <string_view>

namespace quarry::tools {

/// Is told now and then which stage a long job is in, and what fraction of that stage is done.
using Progress = std::function<void(std::string_view stage, double fraction)>;

inline void ignore_progress(std::string_view /*stage*/, double /*fraction*/) {}

}  // namespace quarry::tools
