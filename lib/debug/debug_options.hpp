#pragma once

#include <optional>

#include "debug/checker.hpp"
#include "debug/tracer.hpp"

namespace quarry::detail {

/// The options `check`, `trace` and `poison`. They are set before the first request.
struct DebugOptions {
  [[nodiscard]] bool touches_blocks() const noexcept { return checker || poisons; }
  [[nodiscard]] bool any() const noexcept { return touches_blocks() || tracer; }

  std::optional<Checker> checker;
  std::optional<Tracer> tracer;
  bool poisons = false;
};

}  // namespace quarry::detail
