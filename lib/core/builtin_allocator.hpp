#pragma once

#include <quarry/allocator.hpp>

#include "core/budget.hpp"
#include "platform/epoch.hpp"

namespace quarry::detail {

/// What a built-in strategy declares about itself and its memory.
struct StrategyTraits {
  /// It sets the device and the capture mode itself where it needs them, and its blocks survive a
  /// reset. Its requests on the legacy stream then need no driver call at all.
  bool guards_itself = false;
  /// The host may write a block as soon as it has it.
  bool host_visible = false;
  /// Its cache survives a reset, and it can still trim afterwards.
  bool cache_survives_reset = false;
  /// Frees a block that a reset has left allocated.
  void (*free_after_reset)(Device, void*) noexcept = nullptr;
};

/// The base of the built-in strategies, and all that they may use of an allocator's core.
class BuiltinAllocator : public Allocator {
 public:
  /// A sentence for the message of a refusal, on why reserved memory that is free did not help.
  virtual std::string describe_unusable_memory(std::size_t /*requested*/) { return ""; }

 protected:
  BuiltinAllocator(Device device, Accounting accounting, const StrategyTraits& traits = {});

  /// The epoch that the allocator was made in.
  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }

  /// Counts the reserved bytes, for a strategy with `Accounting::manual`.
  [[nodiscard]] Budget& budget() const noexcept { return budget_; }

 private:
  const Epoch epoch_;
  Budget& budget_;
};

}  // namespace quarry::detail
