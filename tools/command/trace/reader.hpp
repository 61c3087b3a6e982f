#pragma once

#include <cstddef>
#include <filesystem>
#include <istream>

#include "command/common/progress.hpp"
#include "command/trace/error.hpp"
#include "command/trace/trace.hpp"

namespace quarry::tools {

/// The largest log that is read. It holds some 80 million events, which take 16 bytes each.
inline constexpr std::size_t max_log_bytes = std::size_t{4} << 30;

/// Reads a log in RMM's CSV format. Throws a `TraceError` if it is not one. Of a log of several
/// devices it reads `device`, or if that is empty the GPU with the highest peak.
[[nodiscard]] Trace read_trace(std::istream& in, const std::string& device = "");

/// Reads a log from a file, whose name then starts any error's message.
[[nodiscard]] Trace read_trace(const std::filesystem::path& file,
                               const Progress& progress = ignore_progress,
                               const std::string& device = "");

}  // namespace quarry::tools
