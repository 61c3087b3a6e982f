#include <array>
#include <optional>
#include <utility>
#include <vector>

#include <quarry/context.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "process/registry.hpp"
#include "requests/allocator_access.hpp"
#include "requests/request_path.hpp"
#include "support/address_table.hpp"
#include "support/biased_lock.hpp"
#include "support/lazy.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry {
namespace {

using detail::BiasedLock;
using detail::Binding;
using detail::DeviceWait;

struct Record {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  std::shared_ptr<const Binding> binding;
  detail::RequestPath* requests = nullptr;  // Those of the binding's allocator.
  std::optional<StreamRef> stream;          // Empty if the block is for every stream.
  std::shared_ptr<const void> keeps_stream_open;

  /// Whether a reset has taken the block.
  [[nodiscard]] bool is_lost() const noexcept { return requests->epoch().has_ended(); }

  /// Frees the block on its own stream, unless `on` names another.
  void free(const StreamRef* on, DeviceWait wait) const noexcept {
    if (on == nullptr && stream) on = &*stream;
    if (on != nullptr) return requests->deallocate(pointer, bytes, *on);
    requests->deallocate_from_every_stream({pointer, bytes}, wait);
  }
};

/// Part of the table of all raw blocks. Threads take their blocks from different pages, and so
/// mostly use different parts. A record must be dropped outside the lock.
struct alignas(detail::thread_spacing) Shard {
  BiasedLock lock;
  detail::AddressTable<Record> records;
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

std::optional<Record> take_record(const void* pointer) noexcept {
  Shard& shard = shard_of(pointer);
  const BiasedLock::Guard guard(shard.lock);
  return shard.records.remove(pointer);
}

bool free(const void* pointer, const StreamRef* stream, DeviceWait wait) noexcept {
  if (pointer == nullptr) return true;
  const std::optional<Record> record = take_record(pointer);
  if (!record) {
    detail::log(detail::Level::warn, "ignored a free of ", pointer, ", which is no raw block");
    return false;
  }
  record->free(stream, wait);
  return true;
}

}  // namespace

void detail::free_blocks_lost_in_reset(Device device) {
  for (Shard& shard : shards()) {
    std::vector<Record> lost;
    {
      const std::scoped_lock lock(shard.lock);
      for (std::size_t index = 0; index < shard.records.size(); ++index) {
        const Record& record = shard.records[index];
        if (record.binding->stream.device() == device && record.is_lost()) lost.push_back(record);
      }
      for (const Record& record : lost) std::ignore = shard.records.remove(record.pointer);
    }
    for (const Record& record : lost) record.free(nullptr, DeviceWait::now);
  }
}

void* detail::allocate_raw(std::shared_ptr<const Binding> binding, std::size_t bytes,
                           std::size_t alignment, std::optional<StreamRef> stream) {
  if (bytes == 0) return nullptr;
  const Device device = binding->stream.device();
  RequestPath& requests = requests_of(*binding->allocator);
  Record record{.bytes = bytes,
                .binding = std::move(binding),
                .requests = &requests,
                .stream = stream,
                .keeps_stream_open = nullptr};
  auto& known_epoch = unlocked_state(device).epoch_of_raw_blocks;
  if (known_epoch.load(std::memory_order_relaxed) != requests.epoch().id()) {
    free_blocks_lost_in_reset(device);
    known_epoch = requests.epoch().id();
  }

  alignment = alignment_like_cuda_malloc(device, alignment);
  if (const auto* state = stream ? StreamAccess::state(*stream) : nullptr) {
    record.keeps_stream_open = state->keep_open();
  }
  void* const pointer = record.pointer = stream
                                             ? requests.allocate(bytes, *stream, alignment)
                                             : requests.allocate_for_every_stream(bytes, alignment);
  Rollback rollback([&] { record.free(nullptr, DeviceWait::now); });
  {
    Shard& shard = shard_of(pointer);
    const BiasedLock::Guard guard(shard.lock);
    Record* old = shard.records.find(pointer);
    if (old == nullptr) {
      shard.records.add(pointer, std::move(record));
      rollback.commit();
      return pointer;
    }
    std::swap(*old, record);
  }
  // Another device's reset may have left a record at this very address. Its block is freed now.
  if (!record.is_lost()) rollback.commit();
  return pointer;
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
  return detail::allocate_raw(detail::binding_of(context), bytes, default_alignment, stream);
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
  Shard& shard = shard_of(pointer);
  const BiasedLock::Guard guard(shard.lock);
  const Record* known = shard.records.find(pointer);
  if (known == nullptr || known->is_lost()) return std::nullopt;
  return RawBlock{known->bytes, known->binding->allocator};
}

}  // namespace quarry
