#pragma once

#include <optional>
#include <string>
#include <vector>

#include "command/report/survey.hpp"

namespace quarry::tools {

/// Which allocator to use, and why.
struct Advice {
  std::string allocator;  ///< Empty if they all failed.
  std::string reason;
};

/// If plain `pool` reserved much more than was live: a spec that may get it to make do with less.
[[nodiscard]] std::optional<std::string> tighter_pool(const std::vector<Survey>& surveys,
                                                      std::size_t peak_live);

/// Picks the fastest, warm, of the allocators that finished and reserve about as little as any.
[[nodiscard]] Advice advise(const std::vector<Survey>& surveys);

}  // namespace quarry::tools
