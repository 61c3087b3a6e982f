#include "support/thread_slot.hpp"

#include <array>

#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

std::array<ThreadSlot, ThreadSlot::capacity> slots;
std::atomic<std::size_t> slots_used{0};
std::atomic<std::size_t> slots_taken{0};

}  // namespace

// A key's destructor runs after those of thread_local objects, which may well free buffers. Until
// this is initialised it is empty, and threads go without a slot.
const std::optional<pthread_key_t> ThreadSlot::on_exit = []() -> std::optional<pthread_key_t> {
  const auto release = [](void* slot) {
    current = nullptr;
    static_cast<ThreadSlot*>(slot)->taken = false;
    --slots_taken;
  };
  pthread_key_t key{};
  return pthread_key_create(&key, release) == 0 ? std::optional(key) : std::nullopt;
}();

std::span<ThreadSlot> ThreadSlot::used() noexcept { return {slots.data(), slots_used}; }

ThreadSlot* ThreadSlot::claim() noexcept {
  if (!on_exit || slots_taken == capacity) return nullptr;

  for (std::size_t index = 0; index < capacity; ++index) {
    ThreadSlot& slot = slots.at(index);
    if (slot.taken.load(std::memory_order_relaxed) || slot.taken.exchange(true)) continue;
    slot.index = index;
    ++slots_taken;
    raise_to(slots_used, index + 1);
    pthread_setspecific(*on_exit, &slot);
    return current = &slot;
  }
  return nullptr;
}

}  // namespace quarry::detail
