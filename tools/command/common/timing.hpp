#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace quarry::tools {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// No limit on time.
inline constexpr Seconds for_ever = Seconds::max();

/// Host time since its construction.
class Stopwatch {
 public:
  [[nodiscard]] Seconds elapsed() const { return Clock::now() - start_; }

 private:
  Clock::time_point start_ = Clock::now();
};

[[nodiscard]] inline double milliseconds(Seconds time) { return time.count() * 1e3; }

/// The middle of at least one value.
[[nodiscard]] inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

/// The median of `repeats` calls of `sample`: of fewer, but at least one, if `budget` runs out.
template <class Sample>
[[nodiscard]] double median_of(std::size_t repeats, Seconds budget, Sample sample) {
  const Stopwatch watch;
  std::vector<double> values{sample()};
  while (values.size() < repeats && watch.elapsed() < budget) values.push_back(sample());
  return median(std::move(values));
}

}  // namespace quarry::tools
