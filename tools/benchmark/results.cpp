#include "benchmark/results.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <tuple>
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

Goal worst_of(std::string name, const std::vector<Goal>& parts) {
  const auto badness = [](const Goal& goal) {
    const double value = goal.value.value_or(0);
    return std::tuple(goal.verdict() == "missed", !goal.value,
                      goal.better == Better::lower ? value : -value);
  };
  Goal worst = std::ranges::max(parts, {}, badness);
  if (worst.value) worst.basis = worst.name + (worst.basis.empty() ? "" : ": " + worst.basis);
  worst.name = std::move(name);
  return worst;
}

double geometric_mean(const std::vector<double>& values) {
  double sum = 0;
  for (const double value : values) sum += std::log(value);
  return std::exp(sum / static_cast<double>(values.size()));
}

std::string format_figure(double value) {
  if (value < 10) return tools::fixed(value, 3);
  return tools::fixed(value, value < 100 ? 1 : 0);
}

}  // namespace quarry::bench
