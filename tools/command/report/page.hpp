#pragma once

#include <string>
#include <vector>

#include <quarry/device.hpp>

#include "command/report/advice.hpp"
#include "command/report/measurement.hpp"
#include "command/report/profile.hpp"
#include "command/trace/trace.hpp"

namespace quarry::tools {

/// The report as one HTML page that needs no other file. The figures go into it as JSON, which
/// page.js draws.
[[nodiscard]] std::string render_page(const std::string& log_name, const Trace& trace,
                                      const Profile& profile, Device device,
                                      const std::vector<Measurement>& measurements,
                                      const Advice& advice);

}  // namespace quarry::tools
