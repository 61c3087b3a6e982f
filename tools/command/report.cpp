#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <system_error>

#include "command/commands.hpp"
#include "command/common/status_line.hpp"
#include "command/report/page.hpp"

namespace quarry::tools {
namespace {

void write_file(const std::string& file, const std::string& text, std::ios::openmode mode) {
  std::ofstream out(file, mode);
  out << text;
  out.close();
  if (!out) throw std::system_error(errno, std::generic_category(), "cannot write " + file);
}

}  // namespace

bool run_report(const ComparisonOptions& options, const std::string& output) {
  protect_log(options.trace, output, "--output " + output);
  const Comparison comparison(options);
  // Measuring can take minutes, so check first that the file can be written, without emptying it.
  write_file(output, "", std::ios::app);

  const Profile profile(comparison.trace);
  const auto measure_spec = [&](const std::string& spec) {
    return measure(comparison.trace, profile.peak_event, comparison.device, spec, options.verify,
                   StatusLine(spec).progress());
  };
  bool succeeded = true;
  std::vector<Measurement> measurements;
  for (const std::string& spec : comparison.specs) {
    measurements.push_back(measure_spec(spec));
    if (measurements.back().warm_ns_per_event) continue;
    std::cerr << "quarry: " << spec << ": " << measurements.back().failure << '\n';
    succeeded = false;
  }
  const auto tighter = tighter_pool(measurements, comparison.trace.peak_live_bytes);
  if (tighter && options.allocators.empty()) measurements.push_back(measure_spec(*tighter));

  const Advice advice = advise(measurements);
  const std::string name = std::filesystem::path(options.trace).filename();
  write_file(output,
             render_page(name, comparison.trace, profile, comparison.device, measurements, advice),
             std::ios::trunc);
  if (!advice.allocator.empty()) std::cout << "Use " << advice.allocator << ". ";
  std::cout << advice.reason << "\nThe report is in " << output << '\n';
  return succeeded;
}

}  // namespace quarry::tools
