// Four streams of small kernels that allocate their temporaries as they go, against the same
// kernels on buffers that were allocated beforehand.

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#include <quarry/context.hpp>
#include <quarry/error.hpp>

#include "benchmark/section.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

constexpr const char* table = "Four streams of small kernels, wall time";
constexpr const char* ratio_column = "ratio";

constexpr std::size_t stream_count = 4;
constexpr std::size_t steps = 600;
constexpr unsigned most_elements = 1U << 18;
constexpr unsigned threads_per_block = 256;

using Element = std::uint32_t;

__global__ void scramble(const Element* from, Element* to, unsigned count) {
  const unsigned i = (blockIdx.x * blockDim.x) + threadIdx.x;
  if (i < count) to[i] = (from[count - 1 - i] * 2654435761U) + i;
}

/// Has every temporary at hand.
class Preallocated final : public tools::InlinedTarget<Preallocated> {
 public:
  explicit Preallocated(const Context& context)
      : memory_(context.allocate<Element>(2 * stream_count * most_elements)) {}

  void* allocate(std::size_t /*bytes*/, std::size_t stream) override {
    second_ = !second_;
    return memory_.data() + (((2 * stream) + (second_ ? 1 : 0)) * most_elements);
  }

  void deallocate(void* /*pointer*/, std::size_t /*bytes*/, std::size_t /*stream*/) override {}

 private:
  Buffer<Element> memory_;
  bool second_ = false;
};

/// Each step takes one stream's state through two temporaries and back.
class Pipeline {
 public:
  Pipeline(const Context& context, const std::vector<Stream>& streams)
      : streams_(streams), state_(context.fill<Element>(stream_count * most_elements, 1)) {
    Random random;
    const Sizes sizes = log_uniform(4096, most_elements);
    while (counts_.size() < steps) counts_.push_back(static_cast<unsigned>(sizes(random, 0)));
    context.synchronize();
  }

  /// Milliseconds until every kernel has finished.
  double run(tools::Target& temporaries) {
    const tools::Stopwatch watch;
    for (std::size_t step = 0; step < steps; ++step) {
      const std::size_t stream = step % stream_count;
      const unsigned count = counts_[step];
      const std::size_t bytes = count * sizeof(Element);
      Element* const state = state_.data() + (stream * most_elements);

      auto* const first = static_cast<Element*>(temporaries.allocate(bytes, stream));
      launch(state, first, count, stream);
      auto* const second = static_cast<Element*>(temporaries.allocate(bytes, stream));
      launch(first, second, count, stream);
      temporaries.deallocate(first, bytes, stream);
      launch(second, state, count, stream);
      temporaries.deallocate(second, bytes, stream);
    }
    tools::synchronize(streams_);
    return tools::milliseconds(watch.elapsed());
  }

  [[nodiscard]] std::vector<Element> state() const { return state_.to_host(); }

 private:
  void launch(const Element* from, Element* to, unsigned count, std::size_t stream) const {
    cudaLaunchConfig_t config{};
    config.gridDim = (count + threads_per_block - 1) / threads_per_block;
    config.blockDim = threads_per_block;
    config.stream = streams_[stream];
    check_cuda(cudaLaunchKernelEx(&config, scramble, from, to, count), "launching a kernel");
  }

  const std::vector<Stream>& streams_;
  Buffer<Element> state_;
  std::vector<unsigned> counts_;
};

void run(const Bench& bench) {
  const Context context = Context::create(bench.device);
  context.set_allocator("direct");
  const Setup setup{tools::created_streams(bench.device, stream_count)};
  Preallocated preallocated(context);
  const auto target = bench.contender.make(setup);
  Pipeline reference(context, setup.streams);
  Pipeline measured(context, setup.streams);
  reference.run(preallocated);
  measured.run(*target);

  // They take turns, so that a drift in the machine's speed falls on both.
  const std::size_t repeats = bench.contender.main || bench.thorough ? 41 : 11;
  std::vector<double> without;
  std::vector<double> with;
  std::vector<double> ratios;
  for (std::size_t i = 0; i < repeats; ++i) {
    without.push_back(reference.run(preallocated));
    with.push_back(measured.run(*target));
    ratios.push_back(with.back() / without.back());
  }
  if (measured.state() != reference.state()) throw std::runtime_error("the results differ");
  bench.record(table, "preallocated, ms", tools::median(without));
  bench.record(table, "allocating, ms", tools::median(with));
  bench.record(table, ratio_column, tools::median(ratios));
}

std::vector<Goal> goals(const Results& results) {
  return {{"four streams of kernels: time over preallocated buffers",
           results.find(table, rows::pool, ratio_column), Better::lower, 1.05}};
}

bool includes(const Contender& contender, const Conditions& conditions) {
  return !conditions.device.is_host() && (conditions.thorough || !contender.slow);
}

}  // namespace

const Section kernels_section{"kernels", includes, run, goals};

}  // namespace quarry::bench
