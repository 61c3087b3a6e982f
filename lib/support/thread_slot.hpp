#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <optional>
#include <span>

namespace quarry::detail {

/// Data that two threads write is kept this far apart. Processors fetch cache lines in pairs.
inline constexpr std::size_t thread_spacing = 128;

/// A small number, and a cache line, that belong to one thread while it lives. Structures indexed
/// by slot can be updated with plain stores, where an atomic update would cost 10 ns.
struct alignas(thread_spacing) ThreadSlot {
  /// Threads beyond this many at a time get no slot, and take the paths that lock.
  static constexpr std::size_t capacity = 4096;

  /// The calling thread's slot, or null if all are taken.
  static ThreadSlot* mine() noexcept { return current != nullptr ? current : claim(); }

  /// The same, but null until the thread has called `mine`. It saves a fast path that call.
  static ThreadSlot* mine_if_claimed() noexcept { return current; }

  /// The slots up to the highest that was ever given out.
  static std::span<ThreadSlot> used() noexcept;

  std::size_t index = 0;
  std::atomic<const void*> inside{nullptr};  ///< The `BiasedLock` that the thread holds by bias.
  std::atomic<unsigned> lock_holders{0};     ///< For `ForkGate`.
  std::atomic<bool> taken{false};

 private:
  static ThreadSlot* claim() noexcept;

  static const std::optional<pthread_key_t> on_exit;
  [[gnu::tls_model("initial-exec")]] static inline thread_local ThreadSlot* current = nullptr;
};

}  // namespace quarry::detail
