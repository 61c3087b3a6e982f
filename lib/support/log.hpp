#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <sstream>
#include <string_view>

namespace quarry::detail {

/// spdlog's levels, repeated so that only one file has to compile spdlog.
enum class Level : std::uint8_t { trace, debug, info, warn, error, critical, off };

/// The lowest level that is written. Errors are seen by default, so they are for what the user must
/// know and no exception can say. A failed step that has a fallback is a warning.
inline std::atomic<Level> log_level{Level::error};

/// Applies `QUARRY_LOG`, once. Throws if it names no level.
void configure_logging();

void write_log(Level level, std::string_view message);

/// Writes `parts` as one line. With the level off it costs a load and a comparison.
template <class... Parts>
void log(Level level, const Parts&... parts) noexcept {
  if (level < log_level.load(std::memory_order_relaxed)) return;
  try {
    std::ostringstream line;
    (line << ... << parts);
    write_log(level, line.view());
  } catch (...) {  // NOLINT(bugprone-empty-catch): a lost line must not fail a free.
  }
}

/// Runs `step` where nothing may be thrown. Logs a failure and returns whether there was none.
template <class Step>
bool attempt(const char* action, const Step& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    log(Level::warn, "could not ", action, ": ", error.what());
    return false;
  }
}

}  // namespace quarry::detail
