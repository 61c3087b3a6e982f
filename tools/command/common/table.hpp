#pragma once

#include <ostream>
#include <string>
#include <vector>

namespace quarry::tools {

/// Rows of cells. Rows may differ in length.
using Table = std::vector<std::vector<std::string>>;

/// Prints aligned columns: the first `text_columns` to the left, the rest to the right.
void print_table(std::ostream& out, const Table& table, std::size_t text_columns = 1);

/// `value` with this many digits after the point.
[[nodiscard]] std::string fixed(double value, int decimals);

}  // namespace quarry::tools
