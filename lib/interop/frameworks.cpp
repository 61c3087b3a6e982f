#include <quarry/detail/frameworks.hpp>

#include <algorithm>
#include <utility>

#include "buffers/raw.hpp"
#include "buffers/sleep.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "served/gpus.hpp"

namespace quarry::detail {

std::shared_ptr<const Binding> framework_binding(Device device) {
  std::shared_ptr<const Binding> binding = binding_of(standard_context(device));
  AllocatorCore& core = AllocatorCore::of(*binding->allocator);
  if (core.serves_frameworks) return binding;
  core.add_to_registry();
  core.open_to_peers();
  core.serves_frameworks = true;
  return binding;
}

std::vector<std::shared_ptr<Allocator>> framework_allocators() {
  std::vector<std::shared_ptr<Allocator>> allocators = all_allocators();
  std::erase_if(allocators, [](auto& each) { return !AllocatorCore::of(*each).serves_frameworks; });
  return allocators;
}

void empty_framework_caches() {
  for (const auto& allocator : framework_allocators()) allocator->trim();
}

void make_room_for_foreign_allocator(Device device) {
  for (const auto& allocator : framework_allocators()) {
    if (allocator->device() == device) allocator->trim();
  }
}

Stats framework_stats(Allocator& allocator) {
  const DriverBlocks& blocks = AllocatorCore::of(allocator).strategy.driver_blocks();
  Stats stats = allocator.stats();
  const auto subtract = [](std::size_t& total, std::size_t part) {
    total -= std::min(total, part);
  };
  stats.reserved_bytes += stats.asleep_bytes + stats.host_bytes;
  stats.peak_reserved_bytes = std::max(stats.peak_reserved_bytes, stats.reserved_bytes);
  subtract(stats.live_bytes, blocks.live_bytes());
  subtract(stats.reserved_bytes, blocks.held_bytes());
  subtract(stats.peak_reserved_bytes, blocks.held_bytes());
  return stats;
}

ForeignCalls::ForeignCalls(Memory memory) noexcept
    : were_passed_on_(std::exchange(makes_own_calls, true)),
      outer_(std::exchange(served::foreign_memory, memory)) {}

ForeignCalls::~ForeignCalls() {
  makes_own_calls = were_passed_on_;
  served::foreign_memory = outer_;
}

std::optional<RawRecord> segment_around(const void* pointer) {
  if (!Sight::has_hooks()) return std::nullopt;
  std::optional<RawRecord> block = find_raw_record_around(address_of(pointer));
  return block && block->origin == RawOrigin::segment ? block : std::nullopt;
}

void check_foreign_block(const void* pointer) {
  require_awake(pointer, 1);
  wait_for_wake_of(pointer);
}

ReservationCounts reservation_counts(Allocator& allocator) noexcept {
  const AllocatorCore& core = AllocatorCore::of(allocator);
  return {core.reserved.bytes_obtained, core.reserved.growths, core.reserved.releases,
          core.recovery.retries};
}

void set_foreign_bytes(Allocator& allocator, std::size_t bytes) noexcept {
  AllocatorCore::of(allocator).reserved.set_foreign_bytes(bytes);
}

void set_foreign_trim(Device device, void (*trim)(int ordinal)) noexcept {
  unlocked_state(device).trim_foreign = trim;
}

}  // namespace quarry::detail
