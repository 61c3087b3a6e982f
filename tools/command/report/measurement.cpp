#include "command/report/measurement.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include <quarry/strategy.hpp>

#include "command/replay/player.hpp"
#include "command/replay/replay.hpp"
#include "command/replay/verify.hpp"

namespace quarry::tools {
namespace {

/// Plays a trace once, and writes down the allocator's state after each event of the log.
class RecordingTarget final : public Target {
 public:
  RecordingTarget(const Trace& trace, std::size_t peak_event, const Allocator& allocator,
                  Target& target, Measurement& measurement)
      : trace_(trace),
        peak_event_(peak_event),
        allocator_(allocator),
        target_(target),
        measurement_(measurement),
        blocks_(trace.slots) {}

  void* allocate(std::size_t bytes, std::size_t stream) override {
    return target_.allocate(bytes, stream);
  }

  void deallocate(void* pointer, std::size_t bytes, std::size_t stream) override {
    target_.deallocate(pointer, bytes, stream);
  }

  void play(const TraceEvent*& next, const TraceEvent* end, void** slots) override {
    for (; next != end; ++next) {
      void*& pointer = slots[next->slot];
      if (next->action == Action::allocate) {
        pointer = allocate(next->bytes, next->stream);
        blocks_[next->slot] = {reinterpret_cast<std::uintptr_t>(pointer), next->bytes,
                               next->stream};
      } else {
        deallocate(pointer, next->bytes, next->stream);
        blocks_[next->slot] = {};
      }
      if (measurement_.played_events < trace_.logged_events()) record();
    }
  }

 private:
  void record() {
    const Stats stats = allocator_.stats();
    measurement_.reserved.append(stats.reserved_bytes);
    measurement_.peak_reserved_bytes = stats.peak_reserved_bytes;
    if (++measurement_.played_events != peak_event_) return;

    std::vector<PlacedBlock> live = blocks_;
    std::erase_if(live, [](const PlacedBlock& block) { return block.bytes == 0; });
    // A gap longer than all the idle memory must include unmapped addresses, so it is left out.
    const std::size_t idle =
        stats.reserved_bytes - std::min(stats.live_bytes, stats.reserved_bytes);
    measurement_.map = {std::move(live), std::max(idle, stats.live_bytes / 64)};
  }

  const Trace& trace_;
  std::size_t peak_event_;
  const Allocator& allocator_;
  Target& target_;
  Measurement& measurement_;
  std::vector<PlacedBlock> blocks_;  // By slot.
};

}  // namespace

Measurement measure(const Trace& trace, std::size_t peak_event, Device device,
                    const std::string& spec, bool verified, const Progress& progress) {
  Measurement result{spec, Curve(trace.logged_events())};
  try {
    const std::vector<Stream> streams = recorded_streams(device, trace);
    const double warm = [&] {
      const auto allocator = make_allocator(device, spec);
      QuarryTarget target(allocator, streams);
      RecordingTarget recorder(trace, peak_event, *allocator, target, result);
      Player(trace, recorder).pass("first pass", progress);
      Player player(trace, target);
      return time_warm_passes(player, streams, progress);
    }();
    if (verified) {
      QuarryTarget target(make_allocator(device, spec), streams);
      verify(trace, target, streams, progress);
    }
    result.warm_ns_per_event = warm;
    result.verified = verified;
  } catch (const std::exception& error) {
    result.failure = error.what();
  }
  return result;
}

}  // namespace quarry::tools
