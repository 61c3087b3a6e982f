#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

namespace quarry::test {

/// The number in an environment variable, which may be written like 1e8.
inline std::uint64_t setting(const char* variable, std::uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text != nullptr ? static_cast<std::uint64_t>(std::stod(text)) : otherwise;
}

}  // namespace quarry::test
