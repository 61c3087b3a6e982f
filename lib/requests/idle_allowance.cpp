#include "requests/idle_allowance.hpp"

#include <cstdlib>

#include "support/arithmetic.hpp"
#include "support/lazy.hpp"
#include "support/log.hpp"
#include "support/text.hpp"

namespace quarry::detail {
namespace {

/// To other processes, it is as if this one's context were a little larger.
constexpr std::size_t small_bytes = 32 * mib;

/// With `QUARRY_KEEP_FREED`, it is this part of the device.
constexpr std::size_t device_parts = 16;

bool read_setting() {
  const char* text = std::getenv("QUARRY_KEEP_FREED");
  if (text == nullptr || trimmed(text).empty()) return false;
  const std::optional<bool> is_on = parse_flag(text);
  if (!is_on)
    log(Level::error, "QUARRY_KEEP_FREED must be 0 or 1, so ", in_quotes(text), " is ignored");
  return is_on.value_or(false);
}

}  // namespace

std::size_t idle_allowance(Device device) {
  static constinit Lazy<bool> keeps_freed;
  return keeps_freed.get(read_setting) ? device.memory().total_bytes / device_parts : small_bytes;
}

}  // namespace quarry::detail
