#include "harness/work.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>

#include "harness/cuda.hpp"
#include "harness/platform.hpp"

namespace quarry::test {
namespace {

std::atomic<std::uint64_t> host_mismatches = 0;

void write_on_host(const Pattern& pattern) {
  if (pattern.bytes == 0) return;
  auto* const data = static_cast<std::byte*>(pattern.pointer);
  std::size_t done = std::min(pattern.bytes, sizeof(pattern.value));
  std::memcpy(data, &pattern.value, done);
  for (; done < pattern.bytes; done *= 2) {
    std::memcpy(data + done, data, std::min(done, pattern.bytes - done));
  }
}

void check_on_host(const Pattern& pattern) {
  if (pattern.bytes == 0) return;
  const auto* const data = static_cast<const std::byte*>(pattern.pointer);
  const std::size_t period = std::min(pattern.bytes, sizeof(pattern.value));
  if (std::memcmp(data, &pattern.value, period) != 0 ||
      std::memcmp(data, data + period, pattern.bytes - period) != 0) {
    ++host_mismatches;
  }
}

void queue(platform::Action action, Device device, cudaStream_t stream,
           std::span<const Pattern> patterns, std::chrono::microseconds delay) {
  if (patterns.size() > max_patterns) throw std::length_error("too many patterns for one kernel");
  if (patterns.empty()) return;
  if (device.is_host()) {
    std::ranges::for_each(patterns,
                          action == platform::Action::write ? write_on_host : check_on_host);
  } else {
    const CurrentDevice current(device.ordinal());
    ok(platform::launch(action, stream, patterns, delay));
  }
}

}  // namespace

void write(Device device, cudaStream_t stream, std::span<const Pattern> patterns,
           std::chrono::microseconds delay) {
  queue(platform::Action::write, device, stream, patterns, delay);
}

void check(Device device, cudaStream_t stream, std::span<const Pattern> patterns,
           std::chrono::microseconds delay) {
  queue(platform::Action::check, device, stream, patterns, delay);
}

std::uint64_t mismatches(Device device) {
  if (device.is_host()) return host_mismatches.exchange(0);
  const CurrentDevice current(device.ordinal());
  ok(cudaDeviceSynchronize());
  return platform::take_mismatches();
}

void drain(Device device) {
  if (device.is_host()) return;
  const CurrentDevice current(device.ordinal());
  ok(cudaDeviceSynchronize());
}

Busy::Busy(cudaStream_t stream)
    : gate_(platform::launch_gated(stream)), passed_(raw_event(stream)) {}

Busy::~Busy() { platform::open_gate(gate_); }

bool Busy::still() const { return cudaEventQuery(passed_.get()) == cudaErrorNotReady; }

}  // namespace quarry::test
