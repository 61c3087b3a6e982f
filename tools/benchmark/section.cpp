#include "benchmark/section.hpp"

#include <cmath>

namespace quarry::bench {

void Bench::record_mean(std::string_view table, const std::vector<double>& values) const {
  if (values.size() != traces.size()) return;
  double sum = 0;
  for (const double value : values) sum += std::log(value);
  record(table, mean_column, std::exp(sum / static_cast<double>(values.size())));
}

std::vector<Section> all_sections() {
  return {calls_section,      replay_section,    kernels_section,    factories_section,
          generators_section, transfers_section, generality_section, limits_section};
}

}  // namespace quarry::bench
