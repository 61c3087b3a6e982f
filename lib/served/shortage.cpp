#include "served/shortage.hpp"

#include <quarry/error.hpp>

#include <quarry/detail/alignment.hpp>

#include "accounting/label.hpp"
#include "buffers/raw.hpp"
#include "platform/capture.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "requests/out_of_memory_message.hpp"
#include "served/idle_memory.hpp"
#include "served/ordered_frees.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail::served {
namespace {

/// Other threads may fill the caches again between two tries.
constexpr int most_tries = 16;

/// Whom the pool's idle chunks are of use to.
enum class Asker : bool { pool, driver };

void release_without_waiting(ServedGpu& gpu, Asker asker) noexcept {
  collect_survivors();
  attempt("give idle memory back", [&] {
    if (gpu.is_watched) give_back(gpu, Idle::at_all);
    if (asker == Asker::driver && gpu.default_pool != nullptr) gpu.surplus.trim_to(0, gpu);
  });
}

/// Rises whenever one of the GPU's allocators gives memory back.
std::uint64_t releases_on(CUdevice device) {
  std::uint64_t count = 0;
  for (const auto& allocator : all_allocators()) {
    if (allocator->device() == device) count += AllocatorCore::of(*allocator).reserved.releases;
  }
  return count;
}

/// Null if there is no memory. The `mode` is `request_is_optional` or `request_has_fallback`.
void* try_to_add(RawRecord& record, bool& mode) try {
  const auto is_in_mode = set_for_scope(mode, true);
  return add_raw_block(record, texture_alignment);
} catch (const OutOfMemory&) {
  return nullptr;
}

/// A GPU may make more room than it counts as free, as by evicting managed memory.
bool has_room_for(const Epoch& epoch, std::size_t bytes) {
  const MemoryInfo memory = Device(epoch.ordinal()).memory();
  if (bytes <= memory.free_bytes) return true;
  if (bytes > memory.total_bytes) return false;
  const ContextGuard guard(epoch);
  const RelaxedCapture relaxed(epoch);
  const std::unique_ptr<Pages> pages = Pages::of(epoch.ordinal());
  const auto chunk = pages->create(round_up(bytes, pages->granularity()), Exportable::no);
  if (chunk) pages->release(*chunk);
  return chunk.has_value();
}

/// Whether the GPU may have room for `bytes` once Quarry has given back all that is not live.
bool could_fit(AllocatorCore& core, std::size_t bytes) {
  // The blocks that a budget holds back count as live.
  if (core.reserved.limit() || core.budgets != 0) return true;
  const Device device = core.strategy.device();
  std::size_t cached = 0;
  for (const auto& allocator : all_allocators()) {
    if (allocator->device() != device) continue;
    const Stats stats = allocator->stats();
    const std::size_t held = stats.reserved_bytes + stats.asleep_bytes + stats.host_bytes;
    cached += excess_of(held, stats.live_bytes);
  }
  core.strategy.flushes.wait();
  const auto paused = pause_watching(device);  // No memory is on its way back.
  return bytes <= cached || has_room_for(core.strategy.epoch(), bytes - cached);
}

/// Null if idle memory does not make room for the block either.
void* add_without_waiting(ServedGpu& gpu, AllocatorCore& core, RawRecord& record, Asker asker) {
  for (int tries = 1;; ++tries) {
    const std::uint64_t releases = core.reserved.releases;
    if (void* pointer = try_to_add(record, request_is_optional)) return pointer;
    if (tries == most_tries || (tries > 1 && !could_fit(core, record.bytes))) return nullptr;
    release_without_waiting(gpu, asker);
    if (!core.strategy.flushes.wait() && core.reserved.releases == releases) return nullptr;
  }
}

/// A refusal stands once no other thread has freed a block during a try.
void* add_after_trimming(const Allocator& allocator, RawRecord& record) {
  for (int tries = 1; tries < most_tries; ++tries) {
    const std::uint64_t frees = allocator.stats().deallocations;
    if (void* pointer = try_to_add(record, request_has_fallback)) return pointer;
    if (allocator.stats().deallocations == frees) break;
  }
  return add_raw_block(record, texture_alignment);
}

void trim_allocators(CUdevice current, bool of_current) {
  for (const auto& allocator : all_allocators()) {
    const StrategyCalls& strategy = AllocatorCore::of(*allocator).strategy;
    if ((allocator->device() == current) != of_current || strategy.memory_device().is_host())
      continue;
    if (strategy.can_trim()) allocator->trim();
  }
}

}  // namespace

void* add_served_block(ServedGpu& gpu, RawRecord& record) {
  Allocator& allocator = *record.binding->allocator;
  AllocatorCore& core = AllocatorCore::of(allocator);
  const Asker asker = record.stream ? Asker::pool : Asker::driver;
  // Under a limit, the pool's streams may wait for each other all the time. Two tries are slower.
  const bool has_nothing_to_gain = asker == Asker::pool && core.reserved.limit() &&
                                   core.strategy.driver_blocks().idle_bytes() == 0;
  if (!core.strategy.traits().has_driver_blocks || core.reserved.away.spill_limit != 0 ||
      has_nothing_to_gain) {
    return add_raw_block(record, texture_alignment);
  }
  do {
    if (void* pointer = add_without_waiting(gpu, core, record, asker)) return pointer;
    if (could_fit(core, record.bytes)) return add_after_trimming(allocator, record);
  } while (wait_for_survivors() || core.recovery.ask_handler(record.bytes));
  core.requests.trace_refusal(record.bytes, record.stream.value_or(StreamRef(CU_STREAM_LEGACY)),
                              current_label());
  throw OutOfMemory(record.bytes, out_of_memory_message(allocator, record.bytes, ""));
}

// It is true even if nothing was left: idle memory may have gone back since the call failed.
bool make_room(int retries) {
  if (retries > 2 || makes_own_calls || forked || !Sight::has_hooks()) return false;
  CUdevice current = -1;
  driver.cuCtxGetDevice(&current);
  attempt("make room for another library", [&] {
    static thread_local std::uint64_t releases_at_first = 0;
    if (retries == 0) releases_at_first = releases_on(current);
    if (retries < 2) {
      // The current GPU comes first, but the call may be for another.
      for (int ordinal = 0; ordinal < max_gpus; ++ordinal) {
        if ((ordinal == current) == (retries == 0) && Epoch::running(ordinal))
          release_without_waiting(ServedGpu::of(ordinal), Asker::driver);
      }
      return;
    }
    wait_for_survivors();
    trim_allocators(current, true);
    if (releases_on(current) == releases_at_first) trim_allocators(current, false);
  });
  return true;
}

}  // namespace quarry::detail::served
