// How little memory each allocator needs to get through the traces, on created streams.

#include <algorithm>
#include <array>
#include <new>

#include <quarry/context.hpp>

#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"
#include "command/replay/player.hpp"
#include "command/replay/verify.hpp"

namespace quarry::bench {
namespace {

constexpr const char* tight_table = "pool with a limit of 1.05 times the peak live bytes";
constexpr const char* verified_row = "verified pass, ms";
constexpr const char* completed_row = "completes with verification";
constexpr const char* tightest_table = "Tightest limit survived, over peak live";

/// The limits that are tried. Four steps of bisection pick one of them, or none.
constexpr std::array ladder{1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2,
                            1.3,  1.4,  1.6,  1.8,  2.0,   2.5, 3.5};

std::size_t limit_for(const tools::Trace& trace, double ratio) {
  return static_cast<std::size_t>(static_cast<double>(trace.peak_live_bytes) * ratio);
}

/// Fills a GPU, so that an allocator with no limit of its own has one.
class Ballast {
 public:
  explicit Ballast(Device device) : context_(Context::create(device)) {
    context_.set_allocator("direct");
  }

  /// Takes or gives back memory until `bytes` are free, or up to a page more.
  void leave(std::size_t bytes) {
    constexpr std::size_t page = 2 * mib;
    while (!pieces_.empty() && free_bytes() < bytes) pieces_.pop_back();
    for (std::size_t left = free_bytes(); left >= bytes + page; left = free_bytes()) {
      const std::size_t piece = std::min((left - bytes) / page * page, 2 * gib);
      pieces_.push_back(context_.allocate<std::byte>(piece));
    }
  }

 private:
  [[nodiscard]] std::size_t free_bytes() const { return context_.device().memory().free_bytes; }

  Context context_;
  std::vector<Buffer<std::byte>> pieces_;
};

enum class Outcome : std::uint8_t { survives, runs_out, too_slow };

Outcome attempt(const Bench& bench, const tools::Trace& trace, const Setup& setup) try {
  const auto target = bench.contender.make(setup);
  const std::size_t played = tools::Player(trace, *target).pass(bench.patience(1)).events;
  return played == trace.events.size() ? Outcome::survives : Outcome::too_slow;
} catch (const std::bad_alloc&) {
  return Outcome::runs_out;
}

Value tightest_limit(const Bench& bench, const NamedTrace& named, Ballast& ballast) {
  Setup setup{tools::created_streams(bench.device, named.trace.streams)};
  std::size_t low = 0;
  std::size_t high = ladder.size();
  while (low < high) {
    const std::size_t middle = (low + high) / 2;
    const std::size_t limit = limit_for(named.trace, ladder.at(middle));
    if (bench.contender.has_limit) {
      setup.limit = limit;
    } else {
      ballast.leave(limit);
    }
    const Outcome outcome = attempt(bench, named.trace, setup);
    if (outcome == Outcome::too_slow) {
      bench.note(named.name + " was too slow at " + format_figure(ladder.at(middle)) +
                 ", so --thorough may find a tighter limit");
    }
    if (outcome == Outcome::survives) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  if (high < ladder.size()) return ladder.at(high);
  bench.note(named.name + " survives no limit up to " + format_figure(ladder.back()));
  return std::nullopt;
}

bool verifies(const Bench& bench) { return !bench.device.is_host() || bench.thorough; }

/// Whether the trace gets through a limit of 1.05 with verification. Reports its times if so.
bool run_tight(const Bench& bench, const std::string& table, const NamedTrace& named) try {
  const auto& [name, trace] = named;
  const Setup setup{tools::created_streams(bench.device, trace.streams), limit_for(trace, 1.05)};
  {
    const auto target = bench.contender.make(setup);
    tools::Player player(trace, *target);
    const tools::Timing first = player.pass(bench.patience(2));
    if (first.events < trace.events.size()) {
      bench.note(name + " takes too long at 1.05 times its peak without --thorough");
      return false;
    }
    bench.report({table, "first pass, ms", name, tools::milliseconds(first.time)});
    bench.report({table, "warm, ns an event", name, tools::median_of(3, bench.patience(0.1), [&] {
                    return player.pass(bench.patience(1)).ns_per_event();
                  })});
  }
  if (!verifies(bench)) return false;
  const auto target = bench.contender.make(setup);
  const tools::Stopwatch watch;
  tools::verify(trace, *target, setup.streams);
  bench.report({table, verified_row, name, tools::milliseconds(watch.elapsed())});
  return true;
} catch (const std::bad_alloc& error) {
  bench.note(named.name + " does not fit into 1.05 times its peak: " + error.what());
  return false;
}

void measure_tight(const Bench& bench, Programs programs) {
  const std::span<const NamedTrace> traces = bench.traces_of(programs);
  const std::string table = title(programs, tight_table);
  const auto completed = std::ranges::count_if(
      traces, [&](const NamedTrace& named) { return run_tight(bench, table, named); });
  if (traces.empty() || !verifies(bench)) return;
  bench.report({table, completed_row, "share of traces",
                static_cast<double>(completed) / static_cast<double>(traces.size())});
}

void measure_tightest(const Bench& bench, Programs programs, Ballast& ballast) {
  std::vector<double> limits;
  for (const NamedTrace& named : bench.traces_of(programs)) {
    if (const Value limit = tightest_limit(bench, named, ballast)) {
      bench.record(title(programs, tightest_table), named.name, *limit);
      limits.push_back(*limit);
    }
  }
  bench.record_mean(programs, tightest_table, limits);
}

void run(const Bench& bench) {
  if (bench.contender.name == rows::pool) {
    for (const Programs programs : all_programs) measure_tight(bench, programs);
    if (!verifies(bench)) {
      bench.note("verifying on the host device takes minutes, and needs --thorough");
    }
  }
  Ballast ballast(bench.device);
  for (const Programs programs : all_programs) measure_tightest(bench, programs, ballast);
}

std::vector<Goal> goals(const Results& results) {
  std::vector<Goal> all;
  for (const Programs programs : all_programs) {
    const std::string table = title(programs, tight_table);
    Goal goal{title(programs, "limit of 1.05: share of traces that complete, verified"),
              results.find(table, completed_row, "share of traces"), Better::higher, 1};
    double total = 0;
    for (const Figure& figure : results.row(table, verified_row)) total += figure.value;
    if (goal.value) goal.basis = format_figure(total) + " ms in all";
    all.push_back(goal);
  }
  return all;
}

bool includes(const Contender& contender, const Conditions& conditions) {
  if (!contender.peer()) return contender.name == rows::pool;
  return conditions.thorough || !contender.slow;
}

}  // namespace

const Section limits_section{"limits", includes, run, goals};

}  // namespace quarry::bench
