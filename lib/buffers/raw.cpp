#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <quarry/context.hpp>
#include <quarry/raw.hpp>

#include "core/supervisor.hpp"
#include "support/immortal.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry {
namespace {

using detail::Epoch;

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
    return detail::Supervisor::of(*origin.allocator()).epoch();
  }

  void free(StreamRef on) const noexcept { origin.allocator()->deallocate(pointer, bytes, on); }
};

/// Every raw block of the process. No allocator is called, or dropped, under its lock.
class Table {
 public:
  using Records = std::unordered_map<const void*, Record>;

  /// Null until the first allocation, so that a free never has to make it.
  static inline std::atomic<Table*> made{nullptr};

  Table() {
    made = this;
    // Without this, a forked child could inherit the lock from a thread that did not come along.
    const auto unlock = [] { made.load()->mutex_.unlock(); };
    pthread_atfork([] { made.load()->mutex_.lock(); }, unlock, unlock);
  }

  /// Frees what resets of `device` have left behind, and returns a stream of Quarry's own on it.
  Stream visit(Device device) {
    const Epoch epoch = Epoch::current(device);
    {
      const std::scoped_lock lock(mutex_);
      const auto known = visits_.find(device.ordinal());
      if (known != visits_.end() && known->second.epoch == epoch) return known->second.stream;
    }
    for (const Records::node_type& lost : take_lost(device)) {
      lost.mapped().free(lost.mapped().stream());
    }
    Visit visit{epoch, Stream::create(device)};
    const std::scoped_lock lock(mutex_);
    const auto [known, is_first] = visits_.try_emplace(device.ordinal(), visit);
    if (!is_first) std::swap(known->second, visit);
    return known->second.stream;
  }

  void add(Record& record) {
    // Another device's reset may have left a record at this very address.
    const Records::node_type old = take(record.pointer);
    if (old && !old.mapped().epoch().alive()) old.mapped().free(old.mapped().stream());

    const std::scoped_lock lock(mutex_);
    std::swap(records_.try_emplace(record.pointer).first->second, record);
  }

  Records::node_type take(const void* pointer) noexcept {
    const std::scoped_lock lock(mutex_);
    return records_.extract(pointer);
  }

  std::optional<RawBlock> find(const void* pointer) noexcept {
    const std::scoped_lock lock(mutex_);
    const auto known = records_.find(pointer);
    if (known == records_.end() || !known->second.epoch().alive()) return std::nullopt;
    return RawBlock{known->second.bytes, known->second.origin.allocator()};
  }

 private:
  struct Visit {
    Epoch epoch;
    Stream stream;
  };

  std::vector<Records::node_type> take_lost(Device device) {
    std::vector<Records::node_type> lost;
    const std::scoped_lock lock(mutex_);
    lost.reserve(records_.size());
    for (auto next = records_.begin(); next != records_.end();) {
      const auto known = next++;
      const Record& record = known->second;
      if (record.origin.stream().device() == device && !record.epoch().alive()) {
        lost.push_back(records_.extract(known));
      }
    }
    return lost;
  }

  std::mutex mutex_;
  Records records_;
  std::map<int, Visit> visits_;
};

void* allocate(const Context& context, std::size_t bytes, std::size_t alignment,
               std::optional<StreamRef> stream) {
  if (bytes == 0) return nullptr;
  auto& table = detail::immortal<Table>();
  // Work on any other stream would have to be waited for before the block is ready for them all.
  const Stream own = table.visit(context.device());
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
  table.add(record);
  rollback.commit();
  return pointer;
}

bool free(const void* pointer, std::optional<StreamRef> stream) noexcept {
  if (pointer == nullptr) return true;
  Table* table = Table::made;
  const auto node = table != nullptr ? table->take(pointer) : Table::Records::node_type();
  if (!node) {
    detail::log(detail::Level::warn, "ignored a free of ", pointer, ", which is no raw block");
    return false;
  }
  const Record& record = node.mapped();
  if (!stream && record.on_every_stream && record.epoch().alive()) {
    detail::attempt("wait for a block's users", [&] { detail::drain_device(record.epoch()); });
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
  Table* table = Table::made;
  return table != nullptr ? table->find(pointer) : std::nullopt;
}

}  // namespace quarry
