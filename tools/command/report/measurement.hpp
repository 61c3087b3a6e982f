#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include <quarry/device.hpp>

#include "command/common/progress.hpp"
#include "command/report/address_map.hpp"
#include "command/report/curve.hpp"
#include "command/trace/trace.hpp"

namespace quarry::tools {

/// One allocator's memory use and speed on a log, up to its failure if it failed.
struct Measurement {
  std::string allocator;
  Curve reserved;
  std::size_t played_events = 0;
  std::size_t peak_reserved_bytes = 0;        ///< In the one pass that `reserved` shows.
  AddressMap map{};                           ///< Empty if it failed before the peak.
  std::optional<double> warm_ns_per_event{};  ///< If it did not fail.
  bool verified = false;
  std::string failure{};
};

/// Records one pass on a new allocator made from `spec`, with its address map after `peak_event`
/// events, and then times warm passes as `replay` does. An allocator's failure is part of the
/// result.
[[nodiscard]] Measurement measure(const Trace& trace, std::size_t peak_event, Device device,
                                  const std::string& spec, bool verified,
                                  const Progress& progress = ignore_progress);

}  // namespace quarry::tools
