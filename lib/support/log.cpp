#include "support/log.hpp"

// This one comes first, as it configures spdlog.
#include "support/format.hpp"

// The rest of spdlog.
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>
#include <memory>
#include <string>

#include <quarry/diagnostics.hpp>
#include <quarry/error.hpp>

#include "support/lazy.hpp"
#include "support/mutex.hpp"
#include "support/text.hpp"
#include "support/write_signals.hpp"

namespace quarry {
namespace detail {
namespace {

static_assert(static_cast<int>(Level::off) == spdlog::level::off);

std::atomic<bool> level_was_chosen{false};

void choose_level(std::string_view text, const char* source) {
  const std::string name = lower_case(trimmed(text));
  const auto level = spdlog::level::from_str(name);
  if (level == spdlog::level::off && name != "off") {
    throw InvalidArgument(source + std::string(": ") + in_quotes(text) +
                          " is not one of trace, debug, info, warn, error, critical and off");
  }
  log_level = static_cast<Level>(level);
  level_was_chosen = true;
}

}  // namespace

void configure_logging() {
  if (level_was_chosen) return;
  const char* text = std::getenv("QUARRY_LOG");  // NOLINT(concurrency-mt-unsafe)
  if (text != nullptr && !trimmed(text).empty()) choose_level(text, "QUARRY_LOG");
}

void write_log(Level level, std::string_view message) {
  static constinit Mutex mutex;
  static constinit Lazy<spdlog::logger>
      lazy_logger;  // Outside spdlog's registry, which ends at exit.
  const std::scoped_lock lock(mutex);
  spdlog::logger& logger = lazy_logger.get([] {
    spdlog::logger made("quarry", std::make_shared<spdlog::sinks::stderr_sink_st>());
    made.set_level(spdlog::level::trace);
    return made;
  });
  const WriteSignalsIgnored ignored;
  logger.log(static_cast<spdlog::level::level_enum>(level),
             spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace detail

void set_log_level(std::string_view level) { detail::choose_level(level, "log level"); }

}  // namespace quarry
