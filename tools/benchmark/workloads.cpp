#include "benchmark/workloads.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>
#include <vector>

namespace quarry::bench {

Sizes log_uniform(std::size_t least, std::size_t most) {
  return [low = std::log2(least), high = std::log2(most)](Random& random, double /*progress*/) {
    return static_cast<std::size_t>(std::exp2(std::uniform_real_distribution(low, high)(random)));
  };
}

tools::Trace generate(const Churn& churn) {
  Random random(churn.first_stream);
  tools::TraceBuilder builder;
  const auto allocate = [&](double progress) {
    const auto stream = static_cast<std::uint16_t>(churn.first_stream + (random() % churn.streams));
    return builder.allocate(churn.sizes(random, progress), stream);
  };

  std::vector<std::uint32_t> slots(churn.live);
  for (std::uint32_t& slot : slots) slot = allocate(0);
  for (std::size_t i = 0; i < churn.pairs; ++i) {
    std::uint32_t& slot = slots[random() % slots.size()];
    builder.free(slot, builder.block(slot).stream);
    slot = allocate(static_cast<double>(i) / static_cast<double>(churn.pairs));
  }
  return std::move(builder).finish();
}

tools::Trace generate(const Service& service) {
  Random random(service.first_stream);
  const Sizes sizes = log_uniform(service.least_bytes, service.most_bytes);
  tools::TraceBuilder builder;
  std::vector<std::uint32_t> live;
  for (std::size_t i = 0; i < service.requests; ++i) {
    const std::size_t bytes = sizes(random, 0);
    const std::size_t stream = service.first_stream + (random() % service.streams);
    while (builder.live_bytes() + bytes > service.cap) {
      std::swap(live[random() % live.size()], live.back());
      builder.free(live.back(), builder.block(live.back()).stream);
      live.pop_back();
    }
    live.push_back(builder.allocate(bytes, static_cast<std::uint16_t>(stream)));
  }
  return std::move(builder).finish();
}

std::vector<Service> all_services() {
  return {
      {"small", 1200 * mib, 256, mib, 4, 200'000},
      {"tiny", gib, kib, 16 * kib, 64, 800'000},
      crowd_service,
      {"mixed", 8 * gib, 4 * kib, 256 * mib, 1, 60'000},
      {"mixed-8", 8 * gib, 4 * kib, 64 * mib, 8, 100'000},
      huge_service,
  };
}

tools::Trace generate_survivors(std::size_t last_bytes) {
  constexpr std::size_t temporary_bytes = 6 * mib;
  constexpr std::size_t result_bytes = 300 * kib;
  constexpr std::size_t total_bytes = 4000 * mib;
  tools::TraceBuilder builder;
  std::vector<std::uint32_t> temporaries;
  while (builder.live_bytes() + temporary_bytes + result_bytes <= total_bytes) {
    temporaries.push_back(builder.allocate(temporary_bytes, 0));
    builder.allocate(result_bytes, 0);
  }
  for (const std::uint32_t slot : temporaries) builder.free(slot, 0);
  builder.allocate(last_bytes, 0);
  return std::move(builder).finish();
}

tools::Trace generate_burst(std::size_t blocks, std::uint16_t stream, std::uint16_t streams) {
  constexpr std::size_t block_bytes = 512;
  tools::TraceBuilder builder;
  for (std::uint16_t each = 0; each < streams; ++each) {
    builder.free(builder.allocate(block_bytes, each), each);
  }
  std::vector<std::uint32_t> slots(blocks);
  for (std::uint32_t& slot : slots) slot = builder.allocate(block_bytes, stream);
  for (std::size_t i = 0; i < blocks; i += 2) builder.free(slots[i], stream);
  return std::move(builder).finish();
}

tools::Trace generate_pairs(std::size_t bytes, std::size_t streams, std::size_t pairs) {
  tools::TraceBuilder builder;
  for (std::size_t i = 0; i < pairs; ++i) {
    const auto stream = static_cast<std::uint16_t>(i % streams);
    builder.free(builder.allocate(bytes, stream), stream);
  }
  return std::move(builder).finish();
}

tools::Trace with_drifted_sizes(tools::Trace trace, Random& random) {
  std::uniform_real_distribution factor(0.7, 1.0);
  std::unordered_map<std::size_t, std::size_t> new_sizes;
  std::size_t live_bytes = 0;
  trace.peak_live_bytes = 0;
  for (tools::TraceEvent& event : trace.events) {
    std::size_t& bytes = new_sizes[event.bytes];
    if (bytes == 0) {
      bytes =
          static_cast<std::size_t>(std::ceil(static_cast<double>(event.bytes) * factor(random)));
    }
    event.bytes = bytes;
    live_bytes = event.action == tools::Action::allocate ? live_bytes + bytes : live_bytes - bytes;
    trace.peak_live_bytes = std::max(trace.peak_live_bytes, live_bytes);
  }
  return trace;
}

}  // namespace quarry::bench
