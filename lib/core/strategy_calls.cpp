#include "core/strategy_calls.hpp"

#include <quarry/error.hpp>

#include "platform/capture.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {

StrategyCalls::StrategyCalls(Allocator& strategy, Device device, Budget& budget, bool counts_blocks)
    : strategy_(strategy),
      device_(device),
      counts_blocks_(counts_blocks),
      epoch_(Epoch::current(device)),
      budget_(budget) {}

void* StrategyCalls::allocate_guarded(std::size_t bytes, StreamRef stream) {
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  const auto call = [&]() -> void* {
    try {
      return strategy_.do_allocate(bytes, stream);
    } catch (const OutOfMemory&) {
      return nullptr;  // From another allocator that the strategy is built on.
    }
  };
  return counts_blocks_ ? budget_.obtain(round_up(bytes, default_alignment), call) : call();
}

void StrategyCalls::deallocate_guarded(StrategyBlock block, StreamRef stream) noexcept {
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  strategy_.do_deallocate(block.pointer, block.bytes, stream);
  if (counts_blocks_) budget_.unreserve(round_up(block.bytes, default_alignment));
}

void StrategyCalls::deallocate_after_reset(StrategyBlock block) noexcept {
  // Any other strategy's block has gone with the reset, or goes when the strategy is destroyed.
  if (traits_.free_after_reset != nullptr) traits_.free_after_reset(device_, block.pointer);
  if (counts_blocks_) budget_.unreserve(round_up(block.bytes, default_alignment));
}

bool StrategyCalls::can_trim() const noexcept {
  return epoch_.alive() || (traits_.cache_survives_reset && Epoch::running(device_));
}

void StrategyCalls::trim() {
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  strategy_.do_trim();
}

void StrategyCalls::enable_peer_access(Device peer) {
  if (peer == device_) return;
  if (peer.is_host() || device_.is_host()) throw InvalidArgument("peer access is between two GPUs");
  epoch_.require("allocator");
  require_gpu(peer);
  int possible = 0;
  check(driver.cuDeviceCanAccessPeer(&possible, peer.ordinal(), device_.ordinal()),
        "querying peer access");
  if (possible == 0) {
    throw Unsupported(peer.to_string() + " has no peer link to " + device_.to_string());
  }
  const RelaxedCapture relaxed(epoch_);
  strategy_.do_enable_peer_access(peer);
}

Stream StrategyCalls::side_stream() {
  const std::scoped_lock lock(side_stream_mutex_);
  if (!side_stream_) side_stream_ = Stream::create(device_);
  return *side_stream_;
}

}  // namespace quarry::detail
