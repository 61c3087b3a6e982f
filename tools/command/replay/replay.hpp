#pragma once

#include <cstddef>
#include <ostream>
#include <string>
#include <vector>

#include <quarry/device.hpp>

#include "command/common/progress.hpp"
#include "command/replay/player.hpp"
#include "command/trace/trace.hpp"

namespace quarry::tools {

/// What a trace cost one allocator.
struct ReplayResult {
  std::string allocator;
  std::size_t peak_live_bytes = 0;
  std::size_t peak_reserved_bytes = 0;  ///< Over all passes.
  double cold_ms = 0;                   ///< The first pass.
  double warm_ns_per_event = 0;         ///< The median of the later passes.
  bool verified = false;
};

/// Nanoseconds per event on an allocator that has been through the trace once.
[[nodiscard]] double time_warm_passes(Player& player, const std::vector<Stream>& streams,
                                      const Progress& progress);

/// Times the trace on a new allocator made from `spec`, without touching the memory. With
/// `verified`, it is first verified on another new allocator, so that growth is checked too.
[[nodiscard]] ReplayResult replay(const Trace& trace, Device device, const std::string& spec,
                                  bool verified, const Progress& progress = ignore_progress);

/// The built-in strategies for device memory that `device` supports.
[[nodiscard]] std::vector<std::string> comparable_strategies(Device device);

/// Prints what the trace holds, and a row for each result.
void print_comparison(std::ostream& out, const Trace& trace, Device device,
                      const std::vector<ReplayResult>& results);

}  // namespace quarry::tools
