#include "pool/scenario.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <future>
#include <ostream>
#include <random>
#include <vector>

#include <quarry/quarry.hpp>

#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "simulator/simulator.hpp"

namespace quarry::test {
namespace {

using Random = std::mt19937_64;

/// Where blocks are freed elsewhere, one stream in this many frees them all.
constexpr std::size_t consumers_divisor = 4;

/// The value that lies `share` of the way from `least` to `most`, on a logarithmic scale.
std::size_t between(std::size_t least, std::size_t most, double share) {
  const auto low = static_cast<double>(least);
  return std::llround(low * std::pow(static_cast<double>(most) / low, share));
}

double any_share(Random& random) { return std::uniform_real_distribution()(random); }

/// One thread's part of a scenario.
class Player {
 public:
  Player(const Scenario& scenario, Allocator& allocator, std::size_t thread)
      : scenario_(scenario),
        allocator_(allocator),
        random_((std::uint64_t{scenario.seed} << 8U) + thread) {
    while (streams_.size() * scenario.threads < scenario.streams) {
      streams_.push_back(Stream::create(allocator.device()));
    }
  }

  Outcome run() {
    Outcome outcome;
    const std::size_t requests = scenario_.requests / scenario_.threads;
    std::size_t stream = 0;
    for (std::size_t index = 0; index < requests; ++index) {
      const std::size_t bytes = size_at(static_cast<double>(index) / static_cast<double>(requests));
      if (index % scenario_.turn == 0) stream = random_() % streams_.size();
      if (index % 500 == 0) sim::finish_work();
      while (live_bytes_ + bytes > scenario_.cap / scenario_.threads) make_room();
      try {
        live_.push_back({allocator_.allocate(bytes, streams_[stream]), bytes, stream});
        live_bytes_ += bytes;
        outcome.requested_bytes += bytes;
      } catch (const OutOfMemory&) {
        ++outcome.refusals;
        for (std::size_t count = live_.size() / 16; count != 0; --count)
          free(random_() % live_.size());
      }
    }
    while (!live_.empty()) free(0);
    return outcome;
  }

 private:
  struct Block {
    void* pointer;
    std::size_t bytes;
    std::size_t stream;
  };

  std::size_t size_at(double progress) {
    using enum Scenario::Sizes;
    double share = any_share(random_);
    if (scenario_.sizes == two_ends) share = (share * 0.1) + (random_() % 4 == 0 ? 0.9 : 0);
    if (scenario_.sizes == few) share = std::floor(share * 5) / 4;
    if (scenario_.sizes == rising) share = (share * 0.2) + (progress * 0.8);
    if (scenario_.sizes == phases) share = (share + std::fmod(std::floor(progress * 9) * 2, 3)) / 3;
    return between(scenario_.least_bytes, scenario_.most_bytes, share);
  }

  void make_room() {
    using enum Scenario::Frees;
    if (scenario_.frees == oldest) return free(0);
    if (scenario_.frees == random) return free(random_() % live_.size());
    // A stack unwinds part of the way. A phase ends, and leaves a tenth of its blocks.
    const std::size_t kept =
        scenario_.frees == newest ? random_() % live_.size() : live_.size() / 10;
    if (scenario_.frees == all_but_few) std::ranges::shuffle(live_, random_);
    while (live_.size() > kept) free(live_.size() - 1);
  }

  void free(std::size_t index) {
    const Block block = live_[index];
    if (index != 0) live_[index] = live_.back();
    index != 0 ? live_.pop_back() : live_.pop_front();
    const Stream& stream =
        streams_[scenario_.frees_elsewhere ? block.stream / consumers_divisor : block.stream];
    if (scenario_.is_busy && !allocator_.device().is_host()) {
      // The simulator reports a race if the block's next user does not come after this.
      if (scenario_.frees_elsewhere) stream.wait(Event(streams_[block.stream]));
      write(allocator_.device(), stream, {block.pointer, block.bytes, 1});
    }
    allocator_.deallocate(block.pointer, block.bytes, stream);
    live_bytes_ -= block.bytes;
  }

  const Scenario& scenario_;
  Allocator& allocator_;
  Random random_;
  std::vector<Stream> streams_;
  std::deque<Block> live_;
  std::size_t live_bytes_ = 0;
};

}  // namespace

Scenario Scenario::from(std::uint32_t seed) {
  Random random(seed);
  const auto draw = [&](std::size_t least, std::size_t most) {
    return between(least, most, any_share(random));
  };
  const auto one_in = [&](unsigned n) { return random() % n == 0; };
  Scenario made{};
  made.seed = seed;
  made.cap = draw(32_MiB, 8_GiB);
  made.threads = one_in(4) ? draw(2, 8) : 1;
  made.streams = std::max(made.threads, one_in(4) ? 1 : draw(2, 512));
  made.most_bytes = draw(made.cap / 2000, made.cap / made.threads / 4);
  made.least_bytes = draw(256, made.most_bytes);
  made.sizes = static_cast<Sizes>(random() % static_cast<unsigned>(Sizes::count));
  made.frees = static_cast<Frees>(random() % static_cast<unsigned>(Frees::count));
  made.requests = std::clamp<std::size_t>(100 * made.cap / made.most_bytes, 4000, 100'000);
  made.turn = one_in(2) ? 1 : draw(2, 500);
  made.frees_elsewhere = one_in(4);
  made.is_busy = one_in(2);
  if (one_in(2))
    made.limit = std::llround((1.1 + any_share(random)) * static_cast<double>(made.cap));
  return made;
}

std::ostream& operator<<(std::ostream& out, const Scenario& scenario) {
  return out << "seed " << scenario.seed << ": cap " << format_size(scenario.cap) << ", sizes "
             << static_cast<int>(scenario.sizes) << " from " << format_size(scenario.least_bytes)
             << " to " << format_size(scenario.most_bytes) << ", frees "
             << static_cast<int>(scenario.frees) << (scenario.frees_elsewhere ? " elsewhere" : "")
             << ", " << scenario.streams << (scenario.is_busy ? " busy" : "")
             << " streams in turns of " << scenario.turn << ", " << scenario.threads
             << " threads, limit " << (scenario.limit ? format_size(*scenario.limit) : "none");
}

Outcome play(const Scenario& scenario, Allocator& allocator) {
  std::vector<std::future<Outcome>> threads;
  threads.reserve(scenario.threads);
  for (std::size_t thread = 0; thread < scenario.threads; ++thread) {
    threads.push_back(std::async(
        std::launch::async, [&, thread] { return Player(scenario, allocator, thread).run(); }));
  }
  Outcome all;
  for (auto& thread : threads) {
    const Outcome each = thread.get();
    all.refusals += each.refusals;
    all.requested_bytes += each.requested_bytes;
  }
  return all;
}

}  // namespace quarry::test
