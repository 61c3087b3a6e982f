#include "platform/sight.hpp"

#include <chrono>
#include <thread>

#include "platform/epoch.hpp"

namespace quarry::detail {

void Sight::note_hooked_runtime() noexcept {
  if (own_calls != nullptr && quarry_preload_link.served == own_calls) word &= ~no_hooks;
}

void Sight::note_capture() noexcept {
  word += one_capture;
  ++captures_begun;
  while (guards != 0 && !forked) std::this_thread::sleep_for(std::chrono::microseconds(20));
}

}  // namespace quarry::detail
