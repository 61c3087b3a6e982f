// Time and memory while kernels run, so that a freed block is not idle at once. An allocator that
// makes one stream wait for another's block loses time here, and one that never does needs memory.

#include <cuda_runtime_api.h>

#include <quarry/error.hpp>

#include "benchmark/busy_programs.hpp"
#include "benchmark/footprint.hpp"
#include "benchmark/request_player.hpp"
#include "benchmark/section.hpp"
#include "benchmark/spin.hpp"

namespace quarry::bench {
namespace {

constexpr const char* time_table = "With kernels running, ms";
constexpr const char* memory_table = "With kernels running, peak reserved, MiB";
constexpr const char* urgent_column = "urgent: the worst request";

/// A new allocator for one program.
class Trial {
 public:
  explicit Trial(const Bench& bench)
      : bench_(bench),
        setup_{tools::created_streams(bench.device, busy_streams)},
        footprint_(bench.device),
        target_(bench.contender.make(setup_)) {}

  [[nodiscard]] Busy busy() const { return {*target_, setup_.streams}; }

  [[nodiscard]] double reserved_mib() const { return footprint_.over(mib, *target_); }

  /// Records the reserved memory if the program got to its end, since a part of it needs less.
  void record_memory(const std::string& program, bool complete = true) const {
    if (complete) {
      bench_.record(memory_table, program, reserved_mib());
    } else {
      bench_.note(program + " takes too long without --thorough");
    }
  }

 private:
  const Bench& bench_;
  Setup setup_;
  Footprint footprint_;
  std::unique_ptr<tools::Target> target_;
};

/// The rows that goals rest on get several samples. The others get one, to save time.
std::size_t samples(const Bench& bench) {
  const bool judged = !bench.contender.peer() || bench.contender.name == rows::cuda_malloc_async;
  return judged || bench.thorough ? 3 : 1;
}

/// CUDA loads a kernel at its first launch, which takes time and memory, and waits for the GPU.
void load_kernel(const Bench& bench) {
  const Trial trial(bench);
  const Busy busy = trial.busy();
  void* const byte = busy.target.allocate(1, 0);
  spin(busy.streams[0], {}, byte, 1);
  busy.streams[0].synchronize();
  busy.target.deallocate(byte, 1, 0);
}

void measure_time(const Bench& bench, const std::string& name,
                  const std::function<tools::Seconds(const Busy&)>& program) {
  const Trial trial(bench);
  const auto run_once = [&] { return tools::milliseconds(program(trial.busy())); };
  bench.record(time_table, name + ": first run", run_once());
  bench.record(time_table, name, tools::median_of(samples(bench), bench.patience(0.8), run_once));
  trial.record_memory(name);
}

void measure_pipeline(const Bench& bench) {
  void* memory = nullptr;
  check_cuda(cudaHostAlloc(&memory, gib, cudaHostAllocDefault), "cudaHostAlloc");
  const std::unique_ptr<void, decltype(&cudaFreeHost)> owner(memory, cudaFreeHost);
  measure_time(bench, "pipeline", [&](const Busy& busy) {
    return run_pipeline(busy, {static_cast<std::byte*>(memory), gib});
  });
}

void measure_urgent(const Bench& bench) {
  double reserved_mib = 0;
  bench.record(time_table, urgent_column, tools::median_of(samples(bench), bench.patience(1), [&] {
                 const Trial trial(bench);
                 const tools::Seconds worst = run_urgent(trial.busy());
                 reserved_mib = std::max(reserved_mib, trial.reserved_mib());
                 return tools::milliseconds(worst);
               }));
  bench.record(memory_table, "urgent", reserved_mib);
}

void measure_memory(const Bench& bench, const std::string& name,
                    bool (*program)(const Busy&, tools::Seconds)) {
  const Trial trial(bench);
  trial.record_memory(name, program(trial.busy(), bench.patience(samples(bench) > 1 ? 5 : 1)));
}

void run(const Bench& bench) {
  load_kernel(bench);
  measure_pipeline(bench);
  measure_time(bench, "jobs", run_jobs);
  measure_urgent(bench);
  measure_memory(bench, "feed", run_feed);
  if (bench.contender.outlives_streams) {
    measure_memory(bench, "brief", run_brief);
  } else {
    bench.note("brief destroys streams, which this allocator does not allow");
  }
}

std::vector<Goal> goals(const Results& results) {
  const auto over_peer = [&](const std::string& name, const char* table, const char* column,
                             double bound) {
    return ratio_at_most(name + " over cudaMallocAsync's", side(results, table, rows::pool, column),
                         side(results, table, rows::cuda_malloc_async, column), bound);
  };
  return {
      over_peer("pipeline: time", time_table, "pipeline", 1.05),
      over_peer("jobs: time", time_table, "jobs", 1.05),
      over_peer("urgent: worst request", time_table, urgent_column, 2),
      {"urgent: worst request, ms", results.find(time_table, rows::pool, urgent_column),
       Better::lower, worst_request_bound_ms},
      over_peer("brief: reserved", memory_table, "brief", 1.3),
      over_peer("feed: reserved", memory_table, "feed", 1.3),
  };
}

bool includes(const Contender& contender, const Conditions& conditions) {
  return contender.main && !conditions.device.is_host();
}

}  // namespace

const Section busy_section{"busy", includes, run, goals};

}  // namespace quarry::bench
