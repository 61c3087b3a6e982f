// Plays the benchmark's workloads on the pool over a fake GPU, so that a change of policy can be
// tried in seconds. It counts the time of CUDA's calls and of waits; the pool's own is shown apart.

#include <CLI/CLI.hpp>
#include <cmath>
#include <ctime>
#include <deque>
#include <filesystem>
#include <functional>
#include <iostream>
#include <thread>

#include <quarry/detail/frameworks.hpp>
#include <quarry/quarry.hpp>

#include "benchmark/workloads.hpp"
#include "command/common/table.hpp"
#include "command/replay/target.hpp"
#include "command/trace/reader.hpp"
#include "model/fake_gpu.hpp"

namespace quarry::model {
namespace {

using bench::gib;
using bench::kib;
using bench::mib;
using tools::Trace;

constexpr std::size_t time_column = 1;
constexpr std::array<std::size_t, 3> total_columns{3, 4, 9};  ///< They include the warm-up.

/// One pool, and what a part of its run has cost.
class Run {
 public:
  /// A `limit` of 0 is none.
  explicit Run(std::size_t streams, double limit = 0)
      : streams(tools::created_streams(0, streams)) {
    if (limit != 0) pool->set_limit(static_cast<std::size_t>(limit));
  }

  /// Plays the events from `first` up to `last`. `after` is called with each block that is served.
  void play(const Trace& trace, std::vector<void*>& slots, std::size_t first, std::size_t last,
            const std::function<void(const tools::TraceEvent&)>& after = {}) {
    slots.resize(trace.slots);
    for (const tools::TraceEvent& event : std::span(trace.events).subspan(first, last - first)) {
      void*& slot = slots[event.slot];
      if (event.action == tools::Action::free) {
        pool->deallocate(std::exchange(slot, nullptr), event.bytes, streams[event.stream]);
        continue;
      }
      try {
        slot = pool->allocate(event.bytes, streams[event.stream]);
        if (after) after(event);
      } catch (const OutOfMemory&) {
        ++refused_;
      }
    }
    events += last - first;
  }

  void play(const Trace& trace, const std::function<void(const tools::TraceEvent&)>& after = {}) {
    std::vector<void*> slots;
    play(trace, slots, 0, trace.events.size(), after);
  }

  /// Leaves what has happened so far out of the times and counts.
  void end_warm_up() {
    start_ = counts();
    start_clock_ = std::clock();
    events = 0;
  }

  void report(tools::Table& table, const std::string& name) const {
    const Counts spent = counts() - start_;
    const Stats stats = pool->stats();
    const auto over = [](auto value, auto base, int decimals) {
      return tools::fixed(static_cast<double>(value) / static_cast<double>(base), decimals);
    };
    table.push_back(
        {name, over(spent.ns, events, 0),
         over((std::clock() - start_clock_) * (1'000'000'000 / CLOCKS_PER_SEC), events, 0),
         over(stats.peak_reserved_bytes, stats.peak_live_bytes, 3),
         std::to_string(stats.peak_reserved_bytes / mib), std::to_string(spent.created_chunks),
         std::to_string(spent.mapped_chunks), std::to_string(spent.fences),
         std::to_string(spent.device_waits), std::to_string(refused_)});
  }

  std::vector<Stream> streams;
  std::shared_ptr<Allocator> pool = make_allocator(0, "pool");
  std::size_t events = 0;

 private:
  Counts start_ = counts();
  std::clock_t start_clock_ = std::clock();
  std::size_t refused_ = 0;
};

/// A thread that runs one job at a time, while its caller waits.
class Worker {
 public:
  void run(const std::function<void()>& job) {
    job_ = &job;
    job_.notify_one();
    job_.wait(&job);
  }

  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() {
    run([this] { is_done_ = true; });
  }

 private:
  std::atomic<const std::function<void()>*> job_{nullptr};
  bool is_done_ = false;
  std::jthread thread_{[this] {
    while (!is_done_) {
      job_.wait(nullptr);
      (*job_.load())();
      job_ = nullptr;
      job_.notify_one();
    }
  }};
};

void play_trace(tools::Table& table, const std::string& name, const Trace& trace) {
  const auto peak = static_cast<double>(trace.peak_live_bytes);
  for (const auto& [variant, limit] : {std::pair("", 0.0), std::pair(" at 1.05", 1.05 * peak)}) {
    Run run(trace.streams, limit);
    run.play(trace);
    if (limit == 0) run.report(table, name + " first");
    // As in the benchmark, the median of five passes. The memory is that after all of them.
    tools::Table passes;
    while (passes.size() < 5) {
      run.end_warm_up();
      run.play(trace);
      run.report(passes, name + " warm" + variant);
    }
    const std::vector<std::string> last = passes.back();
    std::ranges::sort(passes, {}, [](const auto& row) { return std::stod(row[time_column]); });
    for (const std::size_t column : total_columns) passes[2][column] = last[column];
    table.push_back(passes[2]);
  }

  Run drift(trace.streams);
  bench::Random random;
  std::vector<Trace> passes(21);
  for (Trace& pass : passes) pass = bench::with_drifted_sizes(trace, random);
  for (const Trace& pass : passes) {
    drift.play(pass);
    if (&pass == passes.data()) drift.end_warm_up();
  }
  drift.report(table, name + " drift");
}

/// The trace as PyTorch's, with a kernel for each block that takes 1 ns for every 500 bytes.
void play_with_kernels(tools::Table& table, const std::string& name, const Trace& trace) {
  for (const double cap : {0.0, 1.5, 1.05}) {
    const std::vector<Stream> own = tools::created_streams(0, trace.streams);
    Run run(0, cap * static_cast<double>(trace.peak_live_bytes));
    for (const Stream& stream : own) {
      run.streams.push_back(framework_stream(detail::Framework::pytorch, 0, stream,
                                             detail::StreamLifetime::outlives_its_blocks));
    }
    for (int pass = 0; pass < 2; ++pass) {
      run.end_warm_up();
      run.play(trace, [&](const tools::TraceEvent& event) {
        launch(own[event.stream], static_cast<double>(event.bytes) / 500, Fills::the_gpu);
      });
      tools::synchronize(own);
    }
    run.report(table, name + " in PyTorch" + (cap != 0 ? " at " + tools::fixed(cap, 2) : ""));
  }
}

/// Each trace has a thread, and the threads take turns. The first half is the warm-up.
void play_together(tools::Table& table, const std::string& name, const std::vector<Trace>& traces,
                   double limit = 0) {
  const std::size_t turn = traces.size() == 1 ? 2000 : 500;
  Run run(traces.back().streams, limit);
  std::vector<Worker> workers(traces.size());
  std::vector<std::vector<void*>> slots(traces.size());
  const std::size_t turns = traces[0].logged_events() * 99 / 100 / turn;
  for (std::size_t done = 0; done < turns; ++done) {
    if (done == turns / 2) run.end_warm_up();
    for (std::size_t i = 0; i < traces.size(); ++i) {
      workers[i].run([&] { run.play(traces[i], slots[i], done * turn, (done + 1) * turn); });
    }
  }
  run.report(table, name);
}

void play_services(tools::Table& table) {
  for (const bench::Service& service : bench::all_services()) {
    const std::vector traces{generate(service)};
    for (const double ratio : {0.0, 1.5, 1.2, 1.08}) {
      if (ratio == 1.08 && service.least_bytes < mib) continue;
      if (ratio == 1.2 && service.name == bench::crowd_service.name) continue;
      play_together(table,
                    std::string(service.name) + (ratio != 0 ? " at " + tools::fixed(ratio, 2) : ""),
                    traces, ratio * static_cast<double>(service.cap));
    }
  }
}

void play_threads(tools::Table& table) {
  using bench::Churn, bench::log_uniform;
  play_together(table, "churn 1k", {generate(Churn{1000, 100'000, log_uniform(256, 16 * mib)})});
  std::vector<Trace> churns;
  std::vector<Trace> tenants;
  for (std::size_t stream = 0; stream < 8; ++stream) {
    churns.push_back(generate(Churn{100, 60'000, log_uniform(256, mib), 1, stream}));
    tenants.push_back(
        generate(bench::Service{"", 256 * mib, 4 * kib, 16 * mib, 1, 200'000, stream}));
  }
  play_together(table, "8 threads", churns);
  play_together(table, "tenants", tenants, 4 * gib);
}

/// Three threads with small blocks, beside one that keeps remapping at their common limit.
void play_beside_huge(tools::Table& table) {
  std::vector<Trace> traces;
  for (std::size_t stream = 0; stream < 3; ++stream) {
    traces.push_back(generate(bench::Service{"", 32 * mib, 4 * kib, mib, 1, 60'000, stream}));
  }
  bench::Service huge = bench::huge_service;
  huge.first_stream = traces.size();
  traces.push_back(generate(huge));
  Run run(traces.size(), 1.2 * static_cast<double>(huge.cap + (96 * mib)));
  std::vector<Worker> workers(traces.size());
  std::vector<std::vector<void*>> slots(traces.size());
  constexpr std::size_t turns = 1000;
  for (std::size_t done = 0; done < turns; ++done) {
    if (done == turns / 2) run.end_warm_up();
    for (std::size_t i = 0; i < traces.size(); ++i) {
      const std::size_t turn = i == huge.first_stream ? 4 : 100;
      workers[i].run([&] { run.play(traces[i], slots[i], done * turn, (done + 1) * turn); });
    }
  }
  run.report(table, "beside huge");
}

/// Eight at a time, a new thread and stream allocate 20 blocks, run a kernel and free them.
void play_brief(tools::Table& table) {
  Run run(0);
  bench::Random random;
  const bench::Sizes sizes = bench::log_uniform(kib, 32 * mib);
  for (int round = 0; round < 200; ++round) {
    std::vector<Worker> workers(8);
    const std::vector<Stream> streams = tools::created_streams(0, workers.size());
    std::vector<std::vector<std::pair<void*, std::size_t>>> blocks(workers.size());
    for (std::size_t i = 0; i < 2 * workers.size(); ++i) {
      const std::size_t own = i % workers.size();
      workers[own].run([&] {
        for (int count = 0; count < 10; ++count) {
          const std::size_t bytes = sizes(random, 0);
          blocks[own].emplace_back(run.pool->allocate(bytes, streams[own]), bytes);
        }
      });
    }
    for (std::size_t i = 0; i < workers.size(); ++i) {
      launch(streams[i], 100'000, Fills::a_part);
      for (const auto& [pointer, bytes] : blocks[i])
        run.pool->deallocate(pointer, bytes, streams[i]);
      run.events += 2 * blocks[i].size();
    }
    tools::synchronize(streams);
  }
  run.report(table, "brief");
}

/// Two producers allocate, and two consumers use and free each block, through a queue of 32.
void play_feed(tools::Table& table) {
  Run run(4);
  bench::Random random;
  const bench::Sizes sizes = bench::log_uniform(mib, 128 * mib);
  std::vector<Worker> workers(4);
  std::deque<std::pair<void*, std::size_t>> queue;
  for (std::size_t item = 0; item < 4000; ++item, run.events += 2) {
    const std::size_t producer = item % 2;
    workers[producer].run([&] {
      const std::size_t bytes = sizes(random, 0);
      queue.emplace_back(run.pool->allocate(bytes, run.streams[producer]), bytes);
    });
    if (queue.size() <= 32) continue;
    const Stream& stream = run.streams[2 + producer];
    workers[2 + producer].run([&] {
      const double last_kernel_ends = finish_time(stream);
      launch(stream, 50'000, Fills::a_part);
      run.pool->deallocate(queue.front().first, queue.front().second, stream);
      wait_until(last_kernel_ends);
    });
    queue.pop_front();
  }
  run.report(table, "feed");
}

}  // namespace
}  // namespace quarry::model

int main(int argc, char** argv) try {
  namespace model = quarry::model;
  namespace tools = quarry::tools;
  CLI::App app("Plays workloads on the pool over a fake GPU.");
  std::vector<std::filesystem::path> traces;
  std::set<std::string> parts{"traces", "pytorch", "services", "threads", "kernels"};
  app.add_option("traces", traces, "traces to play")->check(CLI::ExistingFile);
  app.add_option("-p,--parts", parts)
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(parts));
  CLI11_PARSE(app, argc, argv);

  tools::Table table{{"workload", "ns an event", "and of CPU", "over live", "MiB", "created",
                      "mapped", "fences", "waits", "refused"}};
  for (const std::filesystem::path& path : traces) {
    const tools::Trace trace = tools::read_trace(path);
    if (parts.contains("traces")) model::play_trace(table, path.stem(), trace);
    if (parts.contains("pytorch")) model::play_with_kernels(table, path.stem(), trace);
  }
  if (parts.contains("services")) model::play_services(table);
  if (parts.contains("threads")) {
    model::play_threads(table);
    model::play_beside_huge(table);
  }
  if (parts.contains("kernels")) {
    model::play_brief(table);
    model::play_feed(table);
  }
  tools::print_table(std::cout, table);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
