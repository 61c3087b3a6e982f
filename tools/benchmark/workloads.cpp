#include "benchmark/workloads.hpp"

#include <cmath>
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

}  // namespace quarry::bench
