#pragma once

#include <cstdlib>
#include <string>
#include <string_view>

#include <quarry/error.hpp>
#include <quarry/spec.hpp>

#include "support/text.hpp"

namespace quarry::detail {

/// The value of `QUARRY_ALLOCATOR`; empty if it is not set.
[[nodiscard]] inline std::string environment_spec() {
  const char* text = std::getenv("QUARRY_ALLOCATOR");  // NOLINT(concurrency-mt-unsafe)
  return std::string(trimmed(text != nullptr ? text : ""));
}

/// Calls `use` with the spec in `QUARRY_ALLOCATOR`, if there is one. The message of an
/// `InvalidArgument` then names the variable.
template <class Use>
void with_environment_spec(const Use& use) try {
  if (const std::string text = environment_spec(); !text.empty()) use(Spec(text));
} catch (const InvalidArgument& error) {
  const std::string prefix = "QUARRY_ALLOCATOR: ";
  if (std::string_view(error.what()).starts_with(prefix)) throw;
  throw InvalidArgument(prefix + error.what());
}

}  // namespace quarry::detail
