#include "command/replay/verify.hpp"

#include <cstdint>
#include <string>
#include <unordered_map>

#include <quarry/event.hpp>

#include "command/replay/pattern.hpp"
#include "command/replay/player.hpp"

namespace quarry::tools {
namespace {

/// Wraps the target, to fill and check each block. Blocks are numbered by the event that allocates
/// them.
class Verifier final : public InlinedTarget<Verifier> {
 public:
  Verifier(const Trace& trace, Target& target, const std::vector<Stream>& streams)
      : trace_(trace), target_(target), streams_(streams), checker_(streams.front().device()) {}

  void* allocate(std::size_t bytes, std::size_t stream) override {
    const std::uint64_t number = events_++;
    void* const pointer = target_.allocate(bytes, stream);
    if (reinterpret_cast<std::uintptr_t>(pointer) % default_alignment != 0) {
      target_.deallocate(pointer, bytes, stream);
      fail(number, "is not aligned to 256 bytes");
    }
    if (!live_.emplace(pointer, number).second) fail(number, "has the address of a live block");
    write_pattern({pointer, bytes, number}, streams_[stream]);
    return pointer;
  }

  void deallocate(void* pointer, std::size_t bytes, std::size_t stream) override {
    ++events_;
    const std::uint64_t number = live_.extract(pointer).mapped();
    // The recorded program ordered the two streams in some way that the log does not show.
    if (const std::size_t writer = trace_.events[number].stream; writer != stream) {
      streams_[stream].wait(Event(streams_[writer]));
    }
    checker_.check({pointer, bytes, number}, streams_[stream]);
    target_.deallocate(pointer, bytes, stream);
  }

  void finish() const {
    if (const auto number = checker_.first_damaged())
      fail(*number, "was overwritten while it was live");
  }

 private:
  [[noreturn]] void fail(std::uint64_t number, const std::string& fault) const {
    throw VerifyError("verification failed: the block of " +
                      std::to_string(trace_.events[number].bytes) + " bytes from event " +
                      std::to_string(number + 1) + ' ' + fault);
  }

  const Trace& trace_;
  Target& target_;
  const std::vector<Stream>& streams_;
  PatternChecker checker_;
  std::unordered_map<void*, std::uint64_t> live_;
  std::uint64_t events_ = 0;
};

}  // namespace

void verify(const Trace& trace, Target& target, const std::vector<Stream>& streams,
            const Progress& progress) {
  Verifier verifier(trace, target, streams);
  Player(trace, verifier).pass("verifying", progress);
  verifier.finish();
}

}  // namespace quarry::tools
