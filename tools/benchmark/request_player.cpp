#include "benchmark/request_player.hpp"

#include <algorithm>
#include <new>

#include "command/replay/player.hpp"

namespace quarry::bench {

using tools::Action;
using tools::TraceEvent;

RequestTiming& RequestTiming::operator+=(const RequestTiming& other) {
  requests += other.requests;
  refused += other.refused;
  time += other.time;
  worst = std::max(worst, other.worst);
  return *this;
}

// The spare slots keep the next player's off the last cache line.
RequestPlayer::RequestPlayer(const tools::Trace& trace, tools::Target& target, std::size_t batch)
    : trace_(trace),
      target_(target),
      batch_(batch),
      next_(trace.events.data()),
      slots_(trace.slots + 16) {
  for (const TraceEvent& event : trace.events) {
    if (event.action != Action::allocate) continue;
    if (requests_++ % batch == 0) batch_ends_.emplace_back();
    batch_ends_.back() = &event + 1;
  }
}

RequestPlayer::~RequestPlayer() { tools::free_live_blocks(trace_, next_, slots_, target_); }

RequestTiming RequestPlayer::play(std::size_t requests, tools::Seconds budget) {
  RequestTiming total;
  auto start = tools::Clock::now();
  do {
    if (next_batch_ == batch_ends_.size()) {
      finish();
      start = tools::Clock::now();
    }
    const std::size_t count = std::min(batch_, requests_ - (next_batch_ * batch_));
    const std::size_t refused = play_until(batch_ends_[next_batch_++]);
    const auto end = tools::Clock::now();
    total += {count, refused, end - start, end - start};
    start = end;
  } while (total.requests < requests && total.time < budget);
  return total;
}

void RequestPlayer::finish() {
  play_until(std::to_address(trace_.events.end()));
  next_ = trace_.events.data();
  next_batch_ = 0;
}

std::size_t RequestPlayer::play_until(const TraceEvent* end) {
  std::size_t refused = 0;
  while (next_ != end) {
    try {
      target_.play(next_, end, slots_.data());
    } catch (const std::bad_alloc&) {
      slots_[next_->slot] = nullptr;
      ++next_;
      ++refused;
    }
  }
  return refused;
}

}  // namespace quarry::bench
