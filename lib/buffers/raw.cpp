#include <unordered_map>
#include <vector>

#include <quarry/context.hpp>
#include <quarry/raw.hpp>

#include "core/allocator_core.hpp"
#include "core/registry.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry {
namespace {

using detail::Epoch;
using detail::LockedRegistry;

struct Record {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  ByteBuffer origin;  // Empty. It ties the block to its allocator just as a buffer is tied.
  std::optional<Stream> shared_stream{};
  cudaStream_t bare_stream = nullptr;
  bool on_every_stream = false;

  [[nodiscard]] StreamRef stream() const noexcept {
    return shared_stream ? StreamRef(*shared_stream) : StreamRef(bare_stream);
  }

  [[nodiscard]] const Epoch& epoch() const noexcept {
    return detail::AllocatorCore::of(*origin.allocator()).strategy.epoch();
  }

  void free(StreamRef on) const noexcept { origin.allocator()->deallocate(pointer, bytes, on); }
};

using Records = std::unordered_map<const void*, Record>;

}  // namespace

/// Every raw block of the process.
struct detail::RawBlocks : Records {};

namespace {

/// Removes a block's record, for the caller to drop once the registry is unlocked.
Records::node_type take_record(const void* pointer) noexcept {
  const LockedRegistry registry;
  return registry->raw_blocks ? registry->raw_blocks->extract(pointer) : Records::node_type();
}

void add_record(Record& record) {
  {
    const LockedRegistry registry;
    std::swap(detail::get_or_make(registry->raw_blocks)[record.pointer], record);
  }
  // Another device's reset may have left a record at this very address.
  if (record.pointer != nullptr && !record.epoch().alive()) record.free(record.stream());
}

void free_blocks_lost_in_reset(Device device) {
  std::vector<Records::node_type> lost;
  {
    const LockedRegistry registry;
    Records& records = detail::get_or_make(registry->raw_blocks);
    lost.reserve(records.size());
    for (auto next = records.begin(); next != records.end();) {
      const auto known = next++;
      if (known->second.origin.stream().device() == device && !known->second.epoch().alive()) {
        lost.push_back(records.extract(known));
      }
    }
  }
  for (const Records::node_type& node : lost) node.mapped().free(node.mapped().stream());
}

/// A stream that has no work but raw allocations. The first call after a reset cleans up.
Stream raw_stream(Device device) {
  const Epoch epoch = Epoch::current(device);
  const std::optional<Stream> known = LockedRegistry()->on(device).raw_stream;
  if (known && detail::StreamAccess::state(*known)->created_in(epoch)) return *known;
  free_blocks_lost_in_reset(device);
  std::optional<Stream> stream = Stream::create(device);
  const LockedRegistry registry;
  registry->on(device).raw_stream.swap(stream);
  return *registry->on(device).raw_stream;
}

void* allocate(const Context& context, std::size_t bytes, std::size_t alignment,
               std::optional<StreamRef> stream) {
  if (bytes == 0) return nullptr;
  // A block for every stream is ready once its stream is synchronised, so use one with no work.
  const Stream own = raw_stream(context.device());
  const StreamRef on = stream.value_or(own);
  std::ignore = context.allocator();  // Replaces one that a reset has ended.

  Record record{.bytes = bytes,
                .origin = context.allocate<std::byte>(0),
                .bare_stream = on.get(),
                .on_every_stream = !stream};
  if (const auto* state = detail::StreamAccess::state(on)) {
    record.shared_stream = state->share();
  }
  void* const pointer = record.pointer = record.origin.allocator()->allocate(bytes, on, alignment);
  detail::Rollback rollback([&] { record.free(on); });
  if (!stream) own.synchronize();
  add_record(record);
  rollback.commit();
  return pointer;
}

bool free(const void* pointer, std::optional<StreamRef> stream) noexcept {
  if (pointer == nullptr) return true;
  const auto node = take_record(pointer);
  if (!node) {
    detail::log(detail::Level::warn, "ignored a free of ", pointer, ", which is no raw block");
    return false;
  }
  const Record& record = node.mapped();
  if (!stream && record.on_every_stream && record.epoch().alive()) {
    detail::attempt("wait for a block's users", [&] { detail::wait_for_device(record.epoch()); });
  }
  record.free(stream.value_or(record.stream()));
  return true;
}

}  // namespace

void* allocate_raw(const Context& context, std::size_t bytes, std::align_val_t alignment) {
  return allocate(context, bytes, static_cast<std::size_t>(alignment), std::nullopt);
}

void* allocate_raw(const Context& context, std::size_t bytes, StreamRef stream) {
  return allocate(context, bytes, default_alignment, stream);
}

bool free_raw(const void* pointer) noexcept { return free(pointer, std::nullopt); }

bool free_raw(const void* pointer, StreamRef stream) noexcept { return free(pointer, stream); }

std::optional<RawBlock> find_raw(const void* pointer) noexcept {
  const LockedRegistry registry;
  if (registry->raw_blocks == nullptr) return std::nullopt;
  const auto known = registry->raw_blocks->find(pointer);
  if (known == registry->raw_blocks->end() || !known->second.epoch().alive()) return std::nullopt;
  return RawBlock{known->second.bytes, known->second.origin.allocator()};
}

}  // namespace quarry
