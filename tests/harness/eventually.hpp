#pragma once

#include <chrono>
#include <thread>

namespace quarry::test {

/// Whether `condition` comes true soon. CUDA destroys user objects on a thread of its own, and
/// offers no way to wait for that.
template <class Condition>
[[nodiscard]] bool eventually(Condition condition) {
  for (int attempt = 0; attempt < 500; ++attempt) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

}  // namespace quarry::test
