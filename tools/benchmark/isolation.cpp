#include "benchmark/isolation.hpp"

#include <cuda_runtime_api.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <ext/stdio_filebuf.h>
#include <iostream>
#include <nlohmann/json.hpp>
#include <span>
#include <system_error>

#include <quarry/error.hpp>

#include "command/common/table.hpp"

namespace quarry::bench {
namespace {

using Json = nlohmann::json;
using Descriptor = __gnu_cxx::stdio_filebuf<char>;

constexpr unsigned section_timeout_seconds = 40;

void check_system(long result, const char* action) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), action);
}

/// The child's side. It sends each thing that it finds at once, as a line of JSON.
void run_sections(Bench bench, std::span<const Section> sections, std::ostream& parent) {
  const auto send = [&](const char* kind, const Json& content) {
    parent << Json{kind, content}.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n'
           << std::flush;
  };
  bench.report = [&](const Figure& figure) {
    send("figure", {figure.table, figure.row, figure.column, figure.value, figure.peer});
  };
  bench.note = [&](const std::string& text) { send("note", text); };

  try {
    alarm(section_timeout_seconds);
    if (const auto reason = bench.contender.load()) {
      send("missing", *reason);
      return;
    }
    send("device", bench.device.properties().name);
    if (!bench.device.is_host()) check_cuda(cudaSetDevice(bench.device.ordinal()), "cudaSetDevice");
    {
      // What an allocator does once in a process belongs to no measurement.
      const auto target = bench.contender.make({{Stream::legacy(bench.device)}});
      target->deallocate(target->allocate(1, 0), 1, 0);
    }
    send("started", nullptr);
    for (const Section& section : sections) {
      alarm(bench.thorough ? 0 : section_timeout_seconds);
      section.run(bench);
      send("finished", nullptr);
    }
  } catch (const std::exception& error) {
    send("error", error.what());
  }
}

/// The parent's side.
class Listener {
 public:
  Listener(const Contender& contender, std::span<const Section> sections, Results& results)
      : contender_(contender), sections_(sections), results_(results) {}

  void hear(const std::string& kind, const Json& content) {
    if (kind == "figure") {
      // JSON has no infinity and no NaN.
      if (!content[3].is_number()) return;
      results_.figures.push_back({content[0], content[1], content[2], content[3], content[4]});
    } else if (kind == "device") {
      results_.device = content;
    } else if (kind == "note") {
      results_.notes.push_back(where() + content.get<std::string>());
    } else if (kind == "missing") {
      results_.notes.push_back(contender_.name + " is missing: " + content.get<std::string>());
      sections_ = {};
    } else if (kind == "error") {
      error_ = content;
    } else {
      std::cerr << (started_ ? sections_.front().name : "start") << ' '
                << tools::fixed(watch_.elapsed().count(), 1) << " s  ";
      watch_ = {};
      if (std::exchange(started_, true)) sections_ = sections_.subspan(1);
    }
  }

  /// Returns the sections that are still to run.
  std::span<const Section> child_ended(int status) {
    if (sections_.empty()) return {};
    if (WIFSIGNALED(status)) {
      error_ = WTERMSIG(status) == SIGALRM ? "timed out" : strsignal(WTERMSIG(status));
    }
    results_.failures.push_back(where() + error_);
    std::cerr << "FAILED  ";
    return started_ ? sections_.subspan(1) : std::span<const Section>{};
  }

 private:
  [[nodiscard]] std::string where() const {
    return contender_.name + (started_ ? ", " + std::string(sections_.front().name) : "") + ": ";
  }

  const Contender& contender_;
  std::span<const Section> sections_;
  Results& results_;
  tools::Stopwatch watch_;
  bool started_ = false;
  std::string error_ = "the process exited";
};

/// Returns the sections that the child did not get to.
std::span<const Section> run_child(const Contender& contender, std::span<const Section> sections,
                                   const Conditions& conditions, Results& results) {
  std::array<int, 2> ends{};
  check_system(pipe(ends.data()), "pipe");
  Descriptor reading(ends[0], std::ios::in);
  const pid_t child = fork();
  if (child == 0) {
    Descriptor writing(ends[1], std::ios::out);
    std::ostream parent(&writing);
    run_sections({conditions, contender, results, {}, {}}, sections, parent);
    _exit(0);
  }
  close(ends[1]);
  check_system(child, "fork");

  Listener listener(contender, sections, results);
  std::istream in(&reading);
  for (std::string line; std::getline(in, line);) {
    const Json message = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (message.is_array()) listener.hear(message[0], message[1]);
  }
  int status = 0;
  check_system(waitpid(child, &status, 0), "waitpid");
  return listener.child_ended(status);
}

}  // namespace

void run_isolated(const Contender& contender, const std::vector<Section>& sections,
                  const Conditions& conditions, Results& results) {
  std::vector<Section> included = sections;
  std::erase_if(included,
                [&](const Section& section) { return !section.includes(contender, conditions); });
  if (included.empty()) return;

  std::cerr << contender.name << ": ";
  for (std::span<const Section> left = included; !left.empty();) {
    left = run_child(contender, left, conditions, results);
  }
  std::cerr << '\n';
}

}  // namespace quarry::bench
