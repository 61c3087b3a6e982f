#include "benchmark/results.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "command/common/table.hpp"

namespace quarry::bench {
namespace {

Goal ratio(std::string name, const Side& above, const Side& below, Better better, double bound) {
  Goal goal{std::move(name), std::nullopt, better, bound};
  if (above.value && below.value) {
    goal.value = *above.value / *below.value;
    goal.basis = above.name + ' ' + format_figure(*above.value) + " / " + below.name + ' ' +
                 format_figure(*below.value);
  }
  return goal;
}

}  // namespace

Value Results::find(std::string_view table, std::string_view row, std::string_view column) const {
  for (const Figure& figure : figures) {
    if (figure.table == table && figure.row == row && figure.column == column) return figure.value;
  }
  return std::nullopt;
}

std::vector<Figure> Results::row(std::string_view table, std::string_view row) const {
  std::vector<Figure> found;
  std::ranges::copy_if(figures, std::back_inserter(found), [&](const Figure& figure) {
    return figure.table == table && figure.row == row;
  });
  return found;
}

std::string_view Goal::verdict() const {
  if (!value) return "not measured";
  return (better == Better::lower ? *value <= bound : *value >= bound) ? "met" : "missed";
}

Side side(const Results& results, std::string_view table, std::string_view row,
          std::string_view column) {
  return {std::string(row), results.find(table, row, column)};
}

Side best_peer(const Results& results, std::string_view table, std::string_view column,
               Better better) {
  Side best;
  for (const Figure& figure : results.figures) {
    if (!figure.peer || figure.table != table || figure.column != column) continue;
    if (!best.value || (figure.value < *best.value) == (better == Better::lower)) {
      best = {figure.row, figure.value};
    }
  }
  return best;
}

Goal ratio_at_least(std::string name, const Side& above, const Side& below, double bound) {
  return ratio(std::move(name), above, below, Better::higher, bound);
}

Goal ratio_at_most(std::string name, const Side& above, const Side& below, double bound) {
  return ratio(std::move(name), above, below, Better::lower, bound);
}

std::string format_figure(double value) {
  if (value < 10) return tools::fixed(value, 3);
  return tools::fixed(value, value < 100 ? 1 : 0);
}

}  // namespace quarry::bench
