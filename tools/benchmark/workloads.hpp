// Generated workloads, as traces. Nothing here needs CUDA or an allocator.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <string_view>
#include <vector>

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

/// A program whose requests never repeat. Each request draws a log-uniform size and a stream.
/// Random live blocks are freed, each on its own stream, until it fits under a cap on live bytes.
struct Service {
  std::string_view name;
  std::size_t cap;
  std::size_t least_bytes;
  std::size_t most_bytes;  ///< At most `cap`.
  std::size_t streams;
  std::size_t requests;
  std::size_t first_stream = 0;
};

/// The same events in every run. With more `requests`, the trace starts the same and goes on.
[[nodiscard]] tools::Trace generate(const Service& service);

inline constexpr Service crowd_service{"crowd", 64 * mib, kib, 256 * kib, 512, 200'000};
inline constexpr Service huge_service{"huge", 8 * gib, 64 * mib, gib, 1, 8000};

/// The six services that every allocator is compared on.
[[nodiscard]] std::vector<Service> all_services();

/// Pairs of a 6 MiB temporary and a 300 KiB result, up to 4,000 MiB. The temporaries are then
/// freed, and the last request is for `last_bytes`.
[[nodiscard]] tools::Trace generate_survivors(std::size_t last_bytes);

/// Allocates `blocks` of 512 B on `stream`, frees every other one, and then the rest. Before that,
/// each of `streams` allocates and frees one block, so that none can be taken for abandoned.
[[nodiscard]] tools::Trace generate_burst(std::size_t blocks, std::uint16_t stream,
                                          std::uint16_t streams);

/// Allocates a block and frees it, `pairs` times, on `streams` in turn.
[[nodiscard]] tools::Trace generate_pairs(std::size_t bytes, std::size_t streams,
                                          std::size_t pairs);

/// `trace` with each distinct size scaled by a random factor of its own, from 0.7 to 1.
[[nodiscard]] tools::Trace with_drifted_sizes(tools::Trace trace, Random& random);

}  // namespace quarry::bench
