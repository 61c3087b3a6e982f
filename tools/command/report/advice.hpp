#pragma once

#include <optional>
#include <string>
#include <vector>

#include "command/report/measurement.hpp"

namespace quarry::tools {

/// Which allocator to use, and why.
struct Advice {
  std::string allocator;  ///< Empty if they all failed.
  std::string reason;
};

/// If plain `pool` reserved much more than was live: a spec whose limit may make it use less.
[[nodiscard]] std::optional<std::string> tighter_pool(const std::vector<Measurement>& measurements,
                                                      std::size_t peak_live);

/// Of the allocators that finished and reserved close to the least, picks the fastest when warm.
[[nodiscard]] Advice advise(const std::vector<Measurement>& measurements);

}  // namespace quarry::tools
