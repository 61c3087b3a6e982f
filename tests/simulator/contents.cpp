#include "simulator/contents.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

namespace quarry::sim {

Contents::Contents(std::size_t size, Bytes pattern) : size_(size) {
  runs_[0].pattern = std::make_shared<const Bytes>(std::move(pattern));
}

void Contents::assign(std::size_t offset, const Contents& source, std::size_t source_offset,
                      std::size_t size) {
  const std::size_t end = offset + size;
  if (end < size_) runs_[end] = run_from(end);
  runs_.erase(runs_.lower_bound(offset), runs_.lower_bound(end));

  runs_[offset] = source.run_from(source_offset);
  const auto last = source.runs_.lower_bound(source_offset + size);
  for (auto run = source.runs_.upper_bound(source_offset); run != last; ++run) {
    runs_[offset + (run->first - source_offset)] = run->second;
  }
}

void Contents::read(std::uint8_t* destination) const {
  for (auto run = runs_.begin(); run != runs_.end(); ++run) {
    const Bytes& pattern = *run->second.pattern;
    const std::size_t count = length(run);
    const std::size_t phase = run->second.phase % pattern.size();
    std::uint8_t* const start = destination + run->first;
    const std::size_t head = std::min(count, pattern.size() - phase);
    std::memcpy(start, pattern.data() + phase, head);
    std::memcpy(start + head, pattern.data(), std::min(count - head, phase));
    for (std::size_t done = pattern.size(); done < count; done *= 2) {
      std::memcpy(start + done, start, std::min(done, count - done));
    }
  }
}

bool Contents::repeats(std::span<const std::uint8_t> pattern) const {
  const std::size_t period = pattern.size();
  for (auto run = runs_.begin(); run != runs_.end(); ++run) {
    // Two periodic sequences that agree over a common period agree for ever.
    const Bytes& own = *run->second.pattern;
    std::size_t count = std::min(length(run), own.size() * period);
    // A long run matches too if its start does, and it equals itself shifted by one period.
    if (count > period && run->second.phase + count <= own.size()) {
      const std::uint8_t* start = own.data() + run->second.phase;
      if (std::memcmp(start, start + period, count - period) != 0) return false;
      count = period;
    }
    for (std::size_t i = 0; i < count; ++i) {
      if (run->second.at(i) != pattern[(run->first + i) % period]) return false;
    }
  }
  return true;
}

Contents::Run Contents::run_from(std::size_t offset) const {
  const auto& [start, run] = *std::prev(runs_.upper_bound(offset));
  return {run.pattern, run.phase + (offset - start)};
}

std::size_t Contents::length(Runs::const_iterator run) const {
  const auto next = std::next(run);
  return (next == runs_.end() ? size_ : next->first) - run->first;
}

}  // namespace quarry::sim
