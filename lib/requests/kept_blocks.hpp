#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>

#include "requests/builtin_allocator.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Keeps the blocks that are freed on a `FrameworkStream` for that stream, where the strategy would
/// give them to any. It makes no CUDA call. Thread-safe.
class KeptBlocks {
 public:
  /// The blocks, by their stream's key and their size.
  using Blocks = std::multimap<std::pair<std::uint64_t, std::size_t>, StrategyBlock>;

  /// A block of the stream's that has `bytes`, or up to a quarter more. Null if there is none.
  [[nodiscard]] void* take(std::uint64_t stream_key, std::size_t bytes);

  /// Keeps a block that was freed with the size of its request. Returns the bytes that are kept
  /// now. If it throws, it has set `block` to the size that the strategy knows.
  std::size_t keep(std::uint64_t stream_key, StrategyBlock& block);

  /// It takes no lock.
  [[nodiscard]] bool empty() const noexcept { return bytes_ == 0; }

  /// Gives up all the blocks. They are idle after a wait for the device.
  [[nodiscard]] Blocks take_all() noexcept;

 private:
  Mutex mutex_;
  Blocks blocks_;
  std::atomic<std::size_t> bytes_{0};
  // The sizes of the live blocks that serve smaller requests.
  std::unordered_map<const void*, std::size_t> true_sizes_;
};

}  // namespace quarry::detail
