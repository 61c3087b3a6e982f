#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>

#include "command/trace/trace.hpp"

namespace quarry::bench {

inline constexpr std::size_t kib = std::size_t{1} << 10;
inline constexpr std::size_t mib = std::size_t{1} << 20;
inline constexpr std::size_t gib = std::size_t{1} << 30;

using Random = std::mt19937_64;

/// Draws a block's size. `progress` goes from 0 to 1 over the workload.
using Sizes = std::function<std::size_t(Random&, double progress)>;

/// Sizes whose logarithm is uniform.
[[nodiscard]] Sizes log_uniform(std::size_t least, std::size_t most);

/// A workload that allocates `live` blocks, and then `pairs` times frees a random one of them and
/// allocates another in its place.
struct Churn {
  std::size_t live;
  std::size_t pairs;
  Sizes sizes;
  std::size_t streams = 1;  ///< Each new block goes to a random one, and is freed there.
  std::size_t first_stream = 0;
};

/// The same events in every run.
[[nodiscard]] tools::Trace generate(const Churn& churn);

}  // namespace quarry::bench
