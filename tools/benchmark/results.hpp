#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace quarry::bench {

/// One measurement: a cell of a table.
struct Figure {
  std::string table;  ///< The table's title, with the unit.
  std::string row;
  std::string column;
  double value = 0;
  bool peer = false;  ///< Whether the row is another project's allocator.
};

/// A figure, or the lack of one.
using Value = std::optional<double>;

/// Everything that one run found.
struct Results {
  std::string device;
  std::vector<Figure> figures;
  std::vector<std::string> notes;     ///< What was left out, and why.
  std::vector<std::string> failures;  ///< What should have worked.

  [[nodiscard]] Value find(std::string_view table, std::string_view row,
                           std::string_view column) const;

  /// The figures of one row, in the order they were measured.
  [[nodiscard]] std::vector<Figure> row(std::string_view table, std::string_view row) const;
};

/// Which way a figure improves.
enum class Better : bool { lower, higher };

/// A goal of Quarry's, and how a run did against it.
struct Goal {
  std::string name;
  Value value;  ///< None if a figure that it needs was not measured.
  Better better;
  double bound;
  std::string basis{};  ///< The figures that `value` comes from.

  /// "met", "missed" or "not measured".
  [[nodiscard]] std::string_view verdict() const;
};

/// A figure with a name for a goal's basis.
struct Side {
  std::string name;
  Value value;
};

[[nodiscard]] Side side(const Results& results, std::string_view table, std::string_view row,
                        std::string_view column);

/// The peer with the best figure in a column.
[[nodiscard]] Side best_peer(const Results& results, std::string_view table,
                             std::string_view column, Better better = Better::lower);

/// The goal that `above / below` is `bound` or more.
[[nodiscard]] Goal ratio_at_least(std::string name, const Side& above, const Side& below,
                                  double bound);

/// The goal that `above / below` is `bound` or less.
[[nodiscard]] Goal ratio_at_most(std::string name, const Side& above, const Side& below,
                                 double bound);

/// One goal for several that have the same bound: the worst of them, which its basis names. It is
/// missed if any is missed, and otherwise not measured if any is not. `parts` is not empty.
[[nodiscard]] Goal worst_of(std::string name, const std::vector<Goal>& parts);

/// The geometric mean of at least one value.
[[nodiscard]] double geometric_mean(const std::vector<double>& values);

/// Three or more significant digits, without an exponent.
[[nodiscard]] std::string format_figure(double value);

}  // namespace quarry::bench
