#include <array>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include <quarry/context.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "process/registry.hpp"
#include "requests/allocator_access.hpp"
#include "requests/allocator_core.hpp"
#include "support/address_table.hpp"
#include "support/biased_lock.hpp"
#include "support/lazy.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry {
namespace {

using detail::BiasedLock;
using detail::DeviceWait;
using detail::RawKind;
using detail::RawOrigin;
using detail::RawRecord;

/// Whether a reset has taken the block.
bool is_lost(const RawRecord& record) noexcept {
  const bool survives = record.outlasts_reset && record.requests->survives_reset();
  return !survives && record.requests->epoch().has_ended();
}

bool is_of_kind(const RawRecord* record, RawKind kind) noexcept {
  if (record == nullptr) return false;
  if (kind == RawKind::tensor) return record->tensor_bytes != 0;
  return (record->origin == RawOrigin::quarry) == (kind == RawKind::own);
}

/// Frees the block on its own stream, unless `on` names another.
void free_recorded(const RawRecord& record, const StreamRef* on, DeviceWait wait) noexcept {
  if (record.origin == RawOrigin::driver_block) {
    return record.requests->deallocate_driver_block({record.pointer, record.bytes}, nullptr);
  }
  if (record.origin == RawOrigin::segment) {
    return record.requests->deallocate_segment({record.pointer, record.bytes});
  }
  if (on == nullptr && record.stream) on = &*record.stream;
  if (on != nullptr) return record.requests->deallocate(record.pointer, record.bytes, *on);
  record.requests->deallocate_from_every_stream({record.pointer, record.bytes}, wait);
}

/// The starts of the blocks, in order. Few programs ask what lies around an address.
struct OrderedStarts {
  static OrderedStarts& get() noexcept {
    static constinit detail::Lazy<OrderedStarts> instance;
    return instance.get();
  }

  detail::Mutex mutex;  ///< It is taken under a shard's lock.
  std::set<const void*> starts;
  std::atomic<bool> is_complete{false};
};

/// Part of the table of all raw blocks. Threads take their blocks from different pages, and so
/// mostly use different parts. A record must be dropped outside the lock.
struct alignas(detail::thread_spacing) Shard {
  void add(void* pointer, RawRecord&& record) {
    if (is_ordered) [[unlikely]] {
      order(pointer);
    }
    records.add(pointer, std::move(record));
  }

  std::optional<RawRecord> remove(const void* pointer) noexcept {
    if (is_ordered) [[unlikely]] {
      const std::scoped_lock ordered(OrderedStarts::get().mutex);
      OrderedStarts::get().starts.erase(pointer);
    }
    return records.remove(pointer);
  }

  static void order(const void* pointer) {
    const std::scoped_lock ordered(OrderedStarts::get().mutex);
    OrderedStarts::get().starts.insert(pointer);
  }

  BiasedLock lock;
  detail::AddressTable<RawRecord> records;
  bool is_ordered = false;  ///< Whether its blocks are among the `OrderedStarts`.
};

constexpr unsigned shard_bits = 6;
using Shards = std::array<Shard, 1U << shard_bits>;

Shards& shards() noexcept {
  static constinit detail::Lazy<Shards> all;
  return all.get();
}

Shard& shard_of(const void* pointer) noexcept {
  const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(pointer) / (2 * detail::mib);
  return shards()[detail::hash(page) >> (64 - shard_bits)];
}

bool free(const void* pointer, const StreamRef* stream, DeviceWait wait) noexcept {
  if (pointer == nullptr) return true;
  const std::optional<RawRecord> record = detail::take_raw_record(pointer, RawKind::own);
  if (!record) {
    detail::log(detail::Level::warn, "ignored a free of ", pointer, ", which is no raw block");
    return false;
  }
  free_recorded(*record, stream, wait);
  return true;
}

}  // namespace

void detail::free_blocks_lost_in_reset(Device device) {
  const auto is_gone = [&](const RawRecord& each) {
    return each.device() == device && is_lost(each);
  };
  for (const RawRecord& lost : copy_raw_records(is_gone)) {
    Shard& shard = shard_of(lost.pointer);
    {
      // Another thread may have freed it meanwhile, and even have a new block at its address.
      const std::scoped_lock lock(shard.lock);
      const RawRecord* record = shard.records.find(lost.pointer);
      if (record == nullptr || !is_gone(*record)) continue;
      std::ignore = shard.remove(lost.pointer);
    }
    if (lost.is_named) before_free_of_named_block(lost);
    free_recorded(lost, nullptr, DeviceWait::now);
  }
}

void* detail::add_raw_block(RawRecord& record, std::size_t alignment) {
  const Device device = record.device();
  RequestPath& requests = requests_of(*record.binding->allocator);
  auto& known_epoch = unlocked_state(device).epoch_of_raw_blocks;
  if (known_epoch.load(std::memory_order_relaxed) != requests.epoch().id()) {
    free_blocks_lost_in_reset(device);
    known_epoch = requests.epoch().id();
  }

  alignment = alignment_like_cuda_malloc(device, alignment);
  record.requests = &requests;
  // A program whose calls are hooked opens its memory itself, and may insist on being the first.
  if (!record.stream && record.origin == RawOrigin::quarry) requests.root().open_to_peers();
  void* const pointer = record.pointer =
      record.origin == RawOrigin::driver_block ? requests.allocate_driver_block(record.bytes)
      : record.origin == RawOrigin::segment    ? requests.allocate_segment(record.bytes)
      : record.stream ? requests.allocate_raw(record.bytes, *record.stream, alignment)
                      : requests.allocate_for_every_stream(record.bytes, alignment);
  Rollback rollback([&] { free_recorded(record, nullptr, DeviceWait::now); });
  if (record.origin == RawOrigin::stream_ordered && record.stream->get() == CU_STREAM_PER_THREAD) {
    requests.forget_thread_of(pointer);
  }
  {
    Shard& shard = shard_of(pointer);
    const BiasedLock::Guard guard(shard.lock);
    RawRecord* old = shard.records.find(pointer);
    if (old == nullptr) {
      shard.add(pointer, std::move(record));
      rollback.commit();
      return pointer;
    }
    std::swap(*old, record);
  }
  // Another device's reset may have left a record at this very address. Its block is freed now.
  if (!is_lost(record)) rollback.commit();
  return pointer;
}

std::optional<RawRecord> detail::take_raw_record(const void* pointer, RawKind kind) noexcept {
  std::optional<RawRecord> record = [&] {
    Shard& shard = shard_of(pointer);
    const BiasedLock::Guard guard(shard.lock);
    return is_of_kind(shard.records.find(pointer), kind) ? shard.remove(pointer) : std::nullopt;
  }();
  if (record && record->is_named) [[unlikely]] {
    before_free_of_named_block(*record);
  }
  return record;
}

std::optional<RawRecord> detail::find_raw_record(const void* pointer, RawKind kind) noexcept {
  Shard& shard = shard_of(pointer);
  const BiasedLock::Guard guard(shard.lock);
  const RawRecord* known = shard.records.find(pointer);
  return is_of_kind(known, kind) && !is_lost(*known) ? std::optional(*known) : std::nullopt;
}

std::optional<RawRecord> detail::find_raw_record_around(std::uintptr_t address) {
  const auto starting_at = [](const void* pointer) {
    Shard& shard = shard_of(pointer);
    const BiasedLock::Guard guard(shard.lock);
    const RawRecord* known = shard.records.find(pointer);
    return known != nullptr ? std::optional(*known) : std::nullopt;
  };
  const void* start = reinterpret_cast<const void*>(address);
  if (auto record = starting_at(start)) return record;

  OrderedStarts& ordered = OrderedStarts::get();
  for (Shard& shard : std::span(shards()).first(ordered.is_complete ? 0 : shards().size())) {
    const std::scoped_lock lock(shard.lock);
    shard.is_ordered = true;
    for (std::size_t index = 0; index < shard.records.size(); ++index) {
      Shard::order(shard.records[index].pointer);
    }
  }
  ordered.is_complete = true;
  {
    const std::scoped_lock lock(ordered.mutex);
    const auto after = ordered.starts.upper_bound(start);
    start = after != ordered.starts.begin() ? *std::prev(after) : nullptr;
  }
  std::optional<RawRecord> record = starting_at(start);
  return record && address - address_of(start) < record->bytes ? record : std::nullopt;
}

void detail::set_raw_flag(const void* pointer, bool RawRecord::* flag, bool is_on) noexcept {
  Shard& shard = shard_of(pointer);
  const BiasedLock::Guard guard(shard.lock);
  if (RawRecord* known = shard.records.find(pointer)) known->*flag = is_on;
}

std::vector<RawRecord> detail::copy_raw_records(
    const std::function<bool(const RawRecord&)>& is_wanted) {
  std::vector<RawRecord> wanted;
  for (Shard& shard : shards()) {
    const std::scoped_lock lock(shard.lock);
    for (std::size_t index = 0; index < shard.records.size(); ++index) {
      if (is_wanted(shard.records[index])) wanted.push_back(shard.records[index]);
    }
  }
  return wanted;
}

void* detail::allocate_raw(std::shared_ptr<const Binding> binding, std::size_t bytes,
                           std::size_t alignment, std::optional<StreamRef> stream,
                           AtReset at_reset) {
  if (bytes == 0) return nullptr;
  RawRecord record{.bytes = bytes,
                   .binding = std::move(binding),
                   .stream = stream,
                   .outlasts_reset = at_reset == AtReset::stays};
  if (const auto* state = stream ? StreamAccess::state(*stream) : nullptr) {
    record.keeps_stream = state->keep_open();
  }
  return add_raw_block(record, alignment);
}

bool detail::free_raw_later(const void* pointer) noexcept {
  return free(pointer, nullptr, DeviceWait::if_batch_is_full);
}

bool detail::free_raw_without_waiting(const void* pointer) noexcept {
  return free(pointer, nullptr, DeviceWait::later);
}

void* allocate_raw(const Context& context, std::size_t bytes, std::align_val_t alignment) {
  return detail::allocate_raw(detail::binding_of(context), bytes,
                              static_cast<std::size_t>(alignment), std::nullopt);
}

void* allocate_raw(const Context& context, std::size_t bytes, StreamRef stream) {
  return detail::allocate_raw(detail::binding_of(context), bytes, default_alignment, stream,
                              detail::AtReset::stays);
}

void* allocate_raw(Device device, std::size_t bytes, std::align_val_t alignment) {
  return allocate_raw(detail::standard_context(device), bytes, alignment);
}

void* allocate_raw(Device device, std::size_t bytes, StreamRef stream) {
  return allocate_raw(detail::standard_context(device), bytes, stream);
}

bool free_raw(const void* pointer) noexcept { return free(pointer, nullptr, DeviceWait::now); }

bool free_raw(const void* pointer, StreamRef stream) noexcept {
  return free(pointer, &stream, DeviceWait::now);
}

std::optional<RawBlock> find_raw(const void* pointer) noexcept {
  const std::optional<RawRecord> known = detail::find_raw_record(pointer, RawKind::own);
  if (!known) return std::nullopt;
  return RawBlock{known->bytes, known->binding->allocator};
}

}  // namespace quarry
