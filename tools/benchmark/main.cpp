#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>

#include "benchmark/isolation.hpp"
#include "benchmark/report.hpp"
#include "command/common/device_name.hpp"
#include "command/trace/reader.hpp"

namespace quarry::bench {
namespace {

struct Options {
  std::string traces;
  std::string device = "0";
  std::string json;
  std::vector<std::string> sections;
  std::vector<std::string> allocators;
  bool thorough = false;
};

template <class Named>
std::vector<std::string> names_of(const std::vector<Named>& all) {
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), &Named::name);
  return names;
}

std::vector<NamedTrace> read_traces(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (strcasecmp(entry.path().extension().c_str(), ".csv") == 0) files.insert(entry.path());
  }
  if (files.empty()) throw std::runtime_error(folder.string() + " holds no .csv file");
  std::vector<NamedTrace> traces;
  traces.reserve(files.size());
  for (const auto& file : files) traces.push_back({file.stem(), tools::read_trace(file)});
  return traces;
}

bool run(const Options& options) {
  const std::filesystem::path unseen = std::filesystem::path(options.traces) / "unseen";
  const Conditions conditions{
      tools::parse_device(options.device), read_traces(options.traces),
      is_directory(unseen) ? read_traces(unseen) : std::vector<NamedTrace>{}, options.thorough};
  std::vector<Section> sections = all_sections();
  std::erase_if(sections, [&](const Section& section) {
    return std::ranges::count(options.sections, section.name) == 0;
  });
  std::vector<std::string> allocators =
      options.allocators.empty() ? names_of(all_contenders(conditions.device)) : options.allocators;
  // What cudaMallocAsync reserves on a service becomes the pool's limit, so it has to run earlier.
  const auto peer = std::ranges::find(allocators, rows::cuda_malloc_async);
  if (peer != allocators.end()) std::rotate(allocators.begin(), peer, peer + 1);

  Results results;
  std::vector<Goal> goals;
  // The file is brought up to date after each allocator, so a run that is stopped leaves figures.
  const auto save = [&] {
    goals.clear();
    for (const Section& section : sections) {
      std::ranges::move(section.goals(results), std::back_inserter(goals));
    }
    if (options.json.empty()) return;
    std::ofstream file(options.json);
    print_json(file, results, goals);
    if (!file.flush()) throw std::runtime_error(options.json + " cannot be written");
  };

  save();
  for (const std::string& name : allocators) {
    const Contender contender = find_contender(name);
    if (contender.slow && !options.thorough) {
      results.notes.push_back(name + " runs the longer workloads only with --thorough");
    }
    run_isolated(contender, sections, conditions, results);
    save();
  }
  print_report(std::cout, results, goals);
  return results.failures.empty();
}

}  // namespace
}  // namespace quarry::bench

int main(int argc, char** argv) try {
  unsetenv("QUARRY_ALLOCATOR");  // Its `check` or `trace` would change the figures.
  using quarry::bench::names_of;
  quarry::bench::Options options;
  options.sections = names_of(quarry::bench::all_sections());
  std::string known;
  for (const auto& contender : quarry::bench::all_contenders(0)) known += contender.name + ", ";

  CLI::App app("Measures Quarry beside its peers, each in a process of its own.", "quarry-bench");
  app.add_option(
         "--traces", options.traces,
         "A folder of logs in RMM's CSV format. Those in its folder unseen are reported apart")
      ->required()
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
      ->check(CLI::ExistingDirectory);
  app.add_option("-d,--device", options.device, "A GPU's number, or host")->capture_default_str();
  app.add_option("-s,--sections", options.sections, "What to measure (default: all)")
      ->delimiter(',')
      ->check(CLI::IsMember(options.sections));
  app.add_option("-a,--allocators", options.allocators,
                 "Any of " + known + "or a spec (default: all that are named here)");
  app.add_option("--json", options.json, "Also write the results to this file")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_flag("--thorough", options.thorough, "Cut no slow allocator short, which takes minutes");
  CLI11_PARSE(app, argc, argv);
  return quarry::bench::run(options) ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << "quarry-bench: " << error.what() << '\n';
  return EXIT_FAILURE;
}
