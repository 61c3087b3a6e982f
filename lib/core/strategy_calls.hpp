#pragma once

#include <cstddef>
#include <mutex>
#include <optional>

#include <quarry/allocator.hpp>

#include "core/block_table.hpp"
#include "core/builtin_allocator.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Calls a strategy's `do_` methods as they expect to be called: with its device current, safe from
/// graph captures, and within its budget.
class StrategyCalls {
 public:
  StrategyCalls(Allocator& strategy, Device device, Budget& budget, bool counts_blocks);

  /// Call it before the first request.
  void set_traits(const StrategyTraits& traits) noexcept { traits_ = traits; }

  /// Null if there is no memory.
  void* allocate(std::size_t bytes, StreamRef stream) {
    return traits_.guards_itself ? strategy_.do_allocate(bytes, stream)
                                 : allocate_guarded(bytes, stream);
  }

  void deallocate(StrategyBlock block, StreamRef stream) noexcept {
    if (!traits_.guards_itself) return deallocate_guarded(block, stream);
    strategy_.do_deallocate(block.pointer, block.bytes, stream);
  }

  /// Frees a block although its streams have gone with a reset.
  void deallocate_after_reset(StrategyBlock block) noexcept;

  [[nodiscard]] bool can_trim() const noexcept;
  void trim();
  void enable_peer_access(Device peer);

  /// A stream of the allocator's own, for calls whose real stream is being captured.
  [[nodiscard]] Stream side_stream();

  [[nodiscard]] Allocator& allocator() const noexcept { return strategy_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }
  [[nodiscard]] const StrategyTraits& traits() const noexcept { return traits_; }

  /// The device whose memory the strategy uses up.
  [[nodiscard]] Device memory_device() const noexcept {
    return traits_.host_visible ? Device::host() : device_;
  }

 private:
  void* allocate_guarded(std::size_t bytes, StreamRef stream);
  void deallocate_guarded(StrategyBlock block, StreamRef stream) noexcept;

  Allocator& strategy_;
  const Device device_;
  const bool counts_blocks_;
  StrategyTraits traits_;
  const Epoch epoch_;
  Budget& budget_;

  alignas(thread_spacing) Mutex side_stream_mutex_;
  std::optional<Stream> side_stream_;
};

}  // namespace quarry::detail
