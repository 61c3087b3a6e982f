#include "benchmark/report.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "command/common/table.hpp"

namespace quarry::bench {
namespace {

using Json = nlohmann::ordered_json;

/// Tables, rows and columns keep the order in which they were first measured.
Json tables_of(const Results& results) {
  Json tables = Json::object();
  for (const Figure& figure : results.figures) {
    tables[figure.table][figure.row][figure.column] = figure.value;
  }
  return tables;
}

tools::Table lay_out(const Json& rows) {
  tools::Table table{{""}};
  for (const auto& [name, cells] : rows.items()) {
    std::vector<std::string> row{name};
    for (const auto& [column, value] : cells.items()) {
      std::vector<std::string>& header = table.front();
      const std::size_t index = std::ranges::find(header, column) - header.begin();
      if (index == header.size()) header.push_back(column);
      row.resize(header.size());
      row[index] = format_figure(value);
    }
    table.push_back(std::move(row));
  }
  return table;
}

std::string bound_of(const Goal& goal) {
  std::ostringstream text;
  text << (goal.better == Better::lower ? "<= " : ">= ") << goal.bound;
  return text.str();
}

void print_list(std::ostream& out, const char* title, const std::vector<std::string>& lines) {
  if (!lines.empty()) out << '\n' << title << '\n';
  for (const std::string& line : lines) out << "- " << line << '\n';
}

}  // namespace

void print_report(std::ostream& out, const Results& results, const std::vector<Goal>& goals) {
  if (!results.figures.empty()) {
    out << "Measured on " << results.device << '\n';
    const Json tables = tables_of(results);
    for (const auto& [title, rows] : tables.items()) {
      out << '\n' << title << '\n';
      tools::print_table(out, lay_out(rows));
    }

    tools::Table table{{"Target", "figure", "bound", "verdict", "from"}};
    for (const Goal& goal : goals) {
      table.push_back({goal.name, goal.value ? format_figure(*goal.value) : "", bound_of(goal),
                       std::string(goal.verdict()), goal.basis});
    }
    out << '\n';
    tools::print_table(out, table, table.front().size());
  }
  print_list(out, "Left out", results.notes);
  print_list(out, "Failed", results.failures);
}

void print_json(std::ostream& out, const Results& results, const std::vector<Goal>& goals) {
  Json targets = Json::array();
  for (const Goal& goal : goals) {
    targets.push_back({{"name", goal.name},
                       {"figure", goal.value ? Json(*goal.value) : Json()},
                       {"bound", bound_of(goal)},
                       {"verdict", goal.verdict()},
                       {"from", goal.basis}});
  }
  std::set<std::string> peers;
  for (const Figure& figure : results.figures) {
    if (figure.peer) peers.insert(figure.row);
  }
  const Json report{{"device", results.device},     {"peers", peers},
                    {"tables", tables_of(results)}, {"targets", targets},
                    {"notes", results.notes},       {"failures", results.failures}};
  out << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

}  // namespace quarry::bench
