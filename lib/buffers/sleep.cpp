#include "buffers/sleep.hpp"

#include <algorithm>

#include <quarry/context.hpp>
#include <quarry/error.hpp>
#include <quarry/sleep.hpp>

#include "buffers/raw.hpp"
#include "platform/sharing_hooks.hpp"
#include "pool/pool.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "support/format.hpp"

namespace quarry {
namespace detail {
namespace {

/// Null unless the allocator is a GPU's pool.
Pool* as_gpu_pool(Allocator& allocator) {
  return allocator.device().is_host() ? nullptr : dynamic_cast<Pool*>(&allocator);
}

/// The pool itself, or the one under a budget.
Pool& pool_to_move(Allocator& allocator) {
  AllocatorCore& root = AllocatorCore::of(allocator).requests.root();
  Pool* pool = as_gpu_pool(root.strategy.allocator());
  if (pool == nullptr) {
    throw Unsupported("the memory of " + root.spec + " on " + allocator.device().to_string() +
                      " cannot sleep or move; that needs pool, on a GPU");
  }
  root.strategy.epoch().require("allocator");
  return *pool;
}

/// The allocators that hold a GPU's memory. It must have a pool, or else get one as its standard.
std::vector<std::shared_ptr<Allocator>> allocators_to_move(Device device) {
  std::vector<std::shared_ptr<Allocator>> found = all_allocators();
  std::erase_if(found, [&](const auto& each) {
    const StrategyCalls& strategy = AllocatorCore::of(*each).strategy;
    return strategy.memory_device() != device || strategy.is_budget() ||
           strategy.epoch().has_ended();
  });
  if (std::ranges::any_of(found, [](const auto& each) { return as_gpu_pool(*each) != nullptr; })) {
    return found;
  }
  found.push_back(pool_to_move(*Context::for_device(device).allocator()).shared_from_this());
  return found;
}

template <class Visit>
void for_each_gpu_pool(const std::vector<std::shared_ptr<Allocator>>& allocators,
                       const Visit& visit) {
  for (const auto& each : allocators) {
    if (Pool* pool = as_gpu_pool(*each)) visit(*pool);
  }
}

Residence::Selection selection_of(std::string_view region) {
  return region.empty() ? Residence::Selection() : find_region(region);
}

/// Frees what only waits for that, so that less has to be moved.
void empty_caches_of(Pool& pool) {
  collect_sent_tensors();
  trim_foreign_allocator(pool.device());
  pool.trim();
}

void make_room_on(Device device) {
  collect_sent_tensors();
  trim_foreign_allocator(device);
  for (const auto& each : allocators_to_move(device)) each->trim();
}

/// The blocks that may be a library's own: those of `cudaMalloc` and `cudaMallocAsync`, and a
/// framework's small ones. PyTorch hides the state of cuDNN's dropout in a tensor, for one.
std::vector<Range> blocks_of_libraries() {
  constexpr std::size_t largest_state = 4 * mib;
  const auto may_be_one = [](const RawRecord& each) {
    return each.origin == RawOrigin::plain || each.origin == RawOrigin::stream_ordered ||
           (each.origin == RawOrigin::quarry && each.bytes <= largest_state);
  };
  std::vector<Range> blocks;
  for (const RawRecord& each : copy_raw_records(may_be_one)) {
    blocks.push_back({address_of(each.pointer), each.bytes});
  }
  return blocks;
}

[[noreturn]] void refuse_return(const Pool& pool, std::size_t bytes, const char* state) {
  const std::optional<std::size_t> limit = pool.limit();
  throw OutOfMemory(bytes,
                    fmt::format("out of memory on {}: {} {}. The device has {} free, and {} has {} "
                                "reserved and {}. Nothing was lost: make room, and call again.",
                                pool.device().to_string(), format_size(bytes), state,
                                format_size(pool.device().memory().free_bytes), pool.spec(),
                                format_size(pool.stats().reserved_bytes),
                                limit ? "a limit of " + format_size(*limit) : "no limit"));
}

}  // namespace

std::set<int> gpus_with_pools() {
  std::set<int> ordinals;
  for_each_gpu_pool(all_allocators(), [&](Pool& pool) {
    if (!AllocatorCore::of(pool).strategy.epoch().has_ended()) {
      ordinals.insert(pool.device().ordinal());
    }
  });
  return ordinals;
}

void require_awake(const void* start, std::size_t bytes) {
  if (bytes_away_anywhere == 0 || forked) return;
  for_each_gpu_pool(all_allocators(), [&](Pool& pool) {
    if (!pool.residence().has_chunk_in(Place::nowhere, {address_of(start), bytes})) return;
    throw InvalidArgument("this memory of " + pool.device().to_string() +
                          " is asleep: wake it before you use it");
  });
}

std::optional<Device> owner_of_host_chunk(const void* pointer) {
  std::optional<Device> owner;
  if (bytes_away_anywhere == 0 || forked) return owner;
  for_each_gpu_pool(all_allocators(), [&](Pool& pool) {
    for (const Place place : {Place::spilled, Place::offloaded}) {
      if (pool.residence().has_chunk_in(place, {address_of(pointer), 1})) owner = pool.device();
    }
  });
  return owner;
}

void wait_for_wake_of(const void* pointer) {
  if (!Residence::a_wake_was_queued || forked) return;
  for_each_gpu_pool(all_allocators(),
                    [&](Pool& pool) { pool.residence().wait_for_arrival_at(address_of(pointer)); });
}

void keep_in_place(const void* start, std::size_t bytes) {
  if (forked) return;
  for_each_gpu_pool(all_allocators(),
                    [&](Pool& pool) { pool.residence().fix_in_place({address_of(start), bytes}); });
}

}  // namespace detail

RegionScope::RegionScope(std::string_view name)
    : scope_(std::make_unique<detail::ZoneScope>(detail::Zone{detail::add_region(name)})) {}

RegionScope::~RegionScope() = default;

SleepResult sleep(Allocator& pool, const SleepOptions& options) {
  const detail::Residence::Selection region = detail::selection_of(options.region);
  detail::Pool& root = detail::pool_to_move(pool);
  const detail::AllocatorCore& core = detail::AllocatorCore::of(root);
  detail::empty_caches_of(root);
  std::optional<std::vector<detail::Range>> kept;
  // The checker would take lost guard bytes for an overrun.
  if (!options.keep_contents && !core.debug.checker) kept = detail::blocks_of_libraries();
  const auto [freed, copied, awake] = root.residence().sleep(region, kept);
  detail::attempt("recall memory", [] { detail::recall_from_other_processes(); });
  return {freed, copied, awake + (region ? 0 : core.reserved.foreign_bytes())};
}

SleepResult sleep(Device device, const SleepOptions& options) {
  SleepResult total;
  for (const auto& each : detail::allocators_to_move(device)) {
    if (detail::as_gpu_pool(*each) != nullptr) {
      const SleepResult result = sleep(*each, options);
      total.freed_bytes += result.freed_bytes;
      total.copied_bytes += result.copied_bytes;
      total.awake_bytes += result.awake_bytes;
    } else if (options.region.empty()) {
      each->trim();
      total.awake_bytes += each->stats().reserved_bytes;
    }
  }
  return total;
}

void wake(Allocator& pool, const WakeOptions& options) {
  const detail::Residence::Selection region = detail::selection_of(options.region);
  detail::Pool& root = detail::pool_to_move(pool);
  const Stream* stream = options.stream ? &*options.stream : nullptr;
  if (stream != nullptr && stream->device() != root.device()) {
    throw InvalidArgument("a stream of " + stream->device().to_string() + " cannot wake " +
                          root.device().to_string());
  }
  if (stream != nullptr && detail::require_usable(*stream).is_capturing) {
    throw Unsupported("a wake cannot be queued on a stream that is being captured into a graph");
  }
  // What was freed in its sleep need not come back. A trim waits for the device.
  if (stream == nullptr && root.stats().asleep_bytes != 0) root.trim();
  if (root.residence().wake(region, options.keep_copy, stream) == 0) return;
  detail::make_room_on(root.device());
  if (const std::size_t needed = root.residence().wake(region, options.keep_copy, stream)) {
    detail::refuse_return(root, needed, "cannot wake");
  }
}

void wake(Device device, const WakeOptions& options) {
  detail::for_each_gpu_pool(detail::allocators_to_move(device),
                            [&](Allocator& pool) { wake(pool, options); });
}

std::size_t offload(Allocator& pool, std::string_view region) {
  if (region.empty()) throw InvalidArgument("only a named region can be offloaded");
  const unsigned number = detail::find_region(region);
  detail::Pool& root = detail::pool_to_move(pool);
  detail::empty_caches_of(root);
  const auto [moved, left] = root.residence().move(number, detail::Place::offloaded);
  detail::recall_from_other_processes();
  if (left == 0) return moved;
  throw OutOfMemory(left, "the host has no room for the last " + format_size(left) + " of " +
                              detail::describe_region(number) + ", which stay on the device");
}

std::size_t offload(Device device, std::string_view region) {
  std::size_t moved = 0;
  detail::for_each_gpu_pool(detail::allocators_to_move(device),
                            [&](Allocator& pool) { moved += offload(pool, region); });
  return moved;
}

std::size_t bring_back(Allocator& pool, std::string_view region) {
  const detail::Residence::Selection selection = detail::selection_of(region);
  detail::Pool& root = detail::pool_to_move(pool);
  if (root.stats().host_bytes == 0) return 0;
  detail::make_room_on(root.device());
  const auto [moved, left] = root.residence().move(selection, detail::Place::device);
  if (left != 0) detail::refuse_return(root, left, "stay on the host");
  return moved;
}

std::size_t bring_back(Device device, std::string_view region) {
  std::size_t moved = 0;
  detail::for_each_gpu_pool(detail::allocators_to_move(device),
                            [&](Allocator& pool) { moved += bring_back(pool, region); });
  return moved;
}

}  // namespace quarry
