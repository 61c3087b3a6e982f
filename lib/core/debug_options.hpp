#pragma once

#include <optional>

#include "core/checker.hpp"
#include "core/tracer.hpp"

namespace quarry::detail {

/// The options `check`, `trace` and `poison`. They are set before the first request.
struct DebugOptions {
  [[nodiscard]] bool any() const noexcept { return checker || tracer || poisons; }

  std::optional<Checker> checker;
  std::optional<Tracer> tracer;
  bool poisons = false;
};

}  // namespace quarry::detail
