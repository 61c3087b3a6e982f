#pragma once

#include <ostream>
#include <vector>

#include "benchmark/results.hpp"

namespace quarry::bench {

/// The tables, then the goals, then what is missing or failed.
void print_report(std::ostream& out, const Results& results, const std::vector<Goal>& goals);

/// The same as JSON. A figure is at `tables[title][row][column]`.
void print_json(std::ostream& out, const Results& results, const std::vector<Goal>& goals);

}  // namespace quarry::bench
