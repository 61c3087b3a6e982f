#include "buffers/crew.hpp"

#include <chrono>
#include <exception>

namespace quarry::detail {
namespace {

/// Long enough to span the gap between two pieces of a copy. Waking a thread takes about as long.
constexpr std::chrono::microseconds stay_awake{200};

}  // namespace

Crew::Crew(unsigned helpers) {
  try {
    while (helpers_.size() < helpers) helpers_.emplace_back([this] { help(); });
  } catch (const std::exception&) {
    // Fewer threads only make the job slower.
  }
}

Crew::~Crew() {
  unclaimed_ = dismissed;
  unclaimed_.notify_all();
}

void Crew::run(int parts, const std::function<void(int)>& part) noexcept {
  part_ = &part;
  unfinished_ = parts;
  unclaimed_ = parts;
  if (parts > 1) unclaimed_.notify_all();
  while (unfinished_ > 0) {
    if (!do_a_part()) std::this_thread::yield();
  }
}

bool Crew::do_a_part() noexcept {
  int left = unclaimed_;
  do {
    if (left <= 0) return false;
  } while (!unclaimed_.compare_exchange_weak(left, left - 1));
  (*part_)(left - 1);
  --unfinished_;
  return true;
}

void Crew::help() noexcept {
  using Clock = std::chrono::steady_clock;
  Clock::time_point bedtime = Clock::now() + stay_awake;
  while (unclaimed_ != dismissed) {
    if (!do_a_part()) {
      if (Clock::now() < bedtime) {
        std::this_thread::yield();
        continue;
      }
      unclaimed_.wait(0);
    }
    bedtime = Clock::now() + stay_awake;
  }
}

}  // namespace quarry::detail
