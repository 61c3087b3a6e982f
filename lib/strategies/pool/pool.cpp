#include <algorithm>
#include <bit>
#include <cassert>
#include <mutex>

#include <quarry/error.hpp>

#include "core/builtin_allocator.hpp"
#include "platform/capture.hpp"
#include "strategies/builtin.hpp"
#include "strategies/pool/shards.hpp"
#include "strategies/pool/supply.hpp"
#include "strategies/sanitized.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t largest_chunk = std::size_t{8} << 20U;

/// What the pool will pay for busy streams to run side by side. A host that runs far ahead of the
/// device would otherwise give each stream a peak of its own, and work that needs this much memory
/// fills the GPU without help from other streams.
constexpr std::size_t price_of_overlap = std::size_t{1} << 30U;

/// Each chunk costs the same 40 microseconds to map, whatever its size, and a live block keeps its
/// whole chunk from other uses. So they are 8 MiB, and smaller where a limit makes memory dear.
std::size_t chunk_for(std::optional<std::size_t> limit) {
  return limit ? std::min(largest_chunk, std::bit_floor(*limit / 512)) : largest_chunk;
}

/// Quarry's own pool. docs/pool.md explains the design.
class Pool final : public BuiltinAllocator {
 public:
  Pool(Device device, std::size_t chunk)
      : BuiltinAllocator(device, Accounting::manual,
                         {.guards_itself = true, .cache_survives_reset = true}),
        legacy_(StreamAccess::state(Stream::legacy(device))),
        supply_(device, epoch(), chunk, budget(), store_),
        shards_(epoch(), store_) {}

  ~Pool() override {
    // Unmapping does not wait for the kernels that use the memory.
    attempt("wait for a pool's last users", [&] {
      if (epoch().alive()) {
        const ContextGuard guard(epoch());
        do_trim();
      }
      const std::optional<Epoch> now = Epoch::running(device());
      if (now && budget().reserved() != 0) wait_for_device(*now);
    });
  }

  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  [[nodiscard]] bool reserve(std::size_t bytes) {
    const ContextGuard guard(epoch());
    return bytes < SizeBins::size_limit && supply_.grow(bytes, shards_.idle().large());
  }

 private:
  using Draw = std::uintptr_t (Heap::*)(Heap& source, std::size_t size) noexcept;

  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    const std::size_t size = round_up(bytes, granule);
    const Shards::Identity identity = identify(stream);
    if (Shard* shard = shards_.recent(identity.key)) [[likely]] {
      const BiasedLock::Guard guard(shard->lock);
      if (shard->key.load(std::memory_order_relaxed) == identity.key) [[likely]] {
        ++shard->operations;
        if (const std::uintptr_t start = shard->heap.take(size)) [[likely]] {
          return reinterpret_cast<void*>(start);
        }
      }
    }
    return reinterpret_cast<void*>(allocate_slowly(size, identity, stream));
  }

  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override {
    const Range block{reinterpret_cast<std::uintptr_t>(pointer), round_up(bytes, granule)};
    try {
      const Shards::Identity identity = identify(stream);
      Shard* shard = shards_.recent(identity.key);
      if (shard != nullptr && supply_.at_home(block.start)) [[likely]] {
        const BiasedLock::Guard guard(shard->lock);
        if (shard->key.load(std::memory_order_relaxed) == identity.key) [[likely]] {
          ++shard->operations;
          shard->heap.put(block);
          return shard->note_free(epoch(), stream);
        }
      }
      deallocate_slowly(block, identity, stream);
    } catch (const std::exception& error) {
      log(Level::warn, "could not order a free on its stream: ", error.what());
      const std::scoped_lock lock(mutex_);
      put(block, shards_.unfenced());
    }
  }

  void do_trim() override {
    const std::scoped_lock lock(mutex_);
    assert(shards_.valid());
    shards_.settle(nullptr);
    shards_.idle().merge();
    supply_.release(shards_.idle().large());
  }

  void do_enable_peer_access(Device peer) override {
    const std::scoped_lock lock(mutex_);
    supply_.open_to(peer);
  }

  void do_complete_stats(Stats& stats) const override { stats.moved_bytes = supply_.moved_bytes(); }

  [[nodiscard]] Shards::Identity identify(StreamRef stream) const {
    StreamState* state = StreamAccess::state(stream);
    if (state == nullptr) [[unlikely]] {
      if (stream.get() != CU_STREAM_LEGACY) return {bare_stream_key(epoch(), stream), nullptr};
      state = legacy_;
    }
    return {state->key(), state};
  }

  void put(Range block, Heap& heap) noexcept {
    if (supply_.at_home(block.start)) return heap.put(block);
    supply_.put_stitched(block, heap.large());
  }

  [[gnu::noinline]] void deallocate_slowly(Range block, Shards::Identity identity,
                                           CUstream stream) {
    const std::scoped_lock lock(mutex_);
    Shard& shard = shards_.of(identity);
    const std::scoped_lock shard_lock(shard.lock);
    ++shard.operations;
    put(block, shard.heap);
    shard.note_free(epoch(), stream);
  }

  /// Looks for memory in order of what it costs.
  [[gnu::noinline]] std::uintptr_t allocate_slowly(std::size_t size, Shards::Identity identity,
                                                   CUstream stream) {
    const std::scoped_lock lock(mutex_);
    Shard& shard = shards_.of(identity);
    shards_.take_turn(shard);
    std::uintptr_t start = 0;
    const auto found_by = [&](auto step, auto... arguments) {
      const std::scoped_lock shard_lock(shard.lock);
      ++shard.operations;
      start = (this->*step)(shard, size, arguments...);
      return start != 0;
    };
    if (!shards_.crowded() && found_by(&Pool::draw, &Heap::draw_alike)) return start;

    epoch().require("allocator");
    const ContextGuard guard(epoch());
    const auto gathered = [&] { return found_by(&Pool::gather); };
    const std::size_t sheltered = shards_.collect(shard, Shards::Reach::spare);
    if (gathered()) return start;

    // Growth spares streams from robbing, or waiting for, each other, up to half again the peak. A
    // sheltered stream may have a chunk more for each kind of block.
    const Stats now = stats();
    const std::size_t peak = std::max(now.peak_live_bytes, now.live_bytes + size);
    const std::size_t generous = peak + peak / 2;
    const std::size_t shelter = 2 * sheltered * largest_chunk;
    if (now.reserved_bytes + size > generous + shelter) {
      shards_.collect(shard, Shards::Reach::everything);
      if (gathered()) return start;
    }

    // A wait on the legacy stream would ruin the capture of a blocking one.
    const bool may_wait = mode_of(epoch(), stream) == StreamMode::running;
    const Shards::Taker taker{shard, stream};
    if (may_wait && now.reserved_bytes + size > generous + std::max(shelter, price_of_overlap)) {
      const auto patched = [&] { return gathered() || found_by(&Pool::patch); };
      if (shards_.borrow(taker, size, patched)) return start;
    }
    // A stream that holds this much is being fed other streams' blocks, and would be for ever.
    const std::size_t hoard = generous + 8 * largest_chunk;
    if (may_wait && now.reserved_bytes > hoard && shards_.seize(taker, hoard, gathered))
      return start;
    if (found_by(&Pool::grow, peak)) return start;

    // The pool cannot grow enough, so it is worth waiting: on the device, and at last on the host.
    const auto squeezed = [&] { return found_by(&Pool::squeeze); };
    shards_.collect(shard, Shards::Reach::everything);
    if (squeezed() || (may_wait && shards_.seize(taker, 0, squeezed))) return start;
    shards_.settle(&shard);
    return !shards_.idle().empty() && squeezed() ? start : 0;
  }

  /// A block from the memory that is safe on the shard's stream as things are.
  std::uintptr_t draw(Shard& shard, std::size_t size, Draw how) noexcept {
    for (Heap* source : {&shard.heap, shard.parked.get(), &shards_.idle()}) {
      if (source == nullptr) continue;
      if (const std::uintptr_t start = (shard.heap.*how)(*source, size)) return start;
    }
    return 0;
  }

  /// The same, but joins those heaps' ranges in the shard's if no one of them has room.
  std::uintptr_t gather(Shard& shard, std::size_t size) {
    for (const Draw how : {&Heap::draw_alike, &Heap::draw}) {
      if (const std::uintptr_t start = draw(shard, size, how)) return start;
    }
    shard.unpark();
    // Memory for small blocks stays idle, or other streams would set more aside in its place.
    shards_.idle().large().move_to(shard.heap.large());
    const std::uintptr_t start = shard.heap.draw(shard.heap, size);
    return start != 0 ? start : supply_.reuse_stitch(size, shard.heap.large());
  }

  /// A block that is stitched from the shard's own memory alone.
  std::uintptr_t patch(Shard& shard, std::size_t size) {
    FreeSet& free = shard.heap.large();
    return supply_.shortfall(size, free) == 0 ? supply_.provide_under_pressure(size, free) : 0;
  }

  std::uintptr_t grow(Shard& shard, std::size_t size, std::size_t peak_live) {
    return supply_.provide(size, shard.heap.large(), peak_live);
  }

  /// A block from every scrap that is safe on the shard's stream, and the least new memory.
  std::uintptr_t squeeze(Shard& shard, std::size_t size) {
    shard.unpark();
    shards_.idle().move_all_to(shard.heap);
    const auto place = [&] {
      const std::uintptr_t start = shard.heap.draw(shard.heap, size);
      return start != 0 ? start : supply_.provide_under_pressure(size, shard.heap.large());
    };
    if (const std::uintptr_t start = place()) return start;
    shard.heap.merge();
    return place();
  }

  StreamState* const legacy_;  // Lasts as long as the process.
  NodeStore store_;
  Supply supply_;
  Shards shards_;
  alignas(thread_spacing) std::mutex mutex_;
};

std::shared_ptr<Allocator> make_pool(Device device, const Spec& spec) {
  require_feature(device.properties().virtual_memory, device, spec, "virtual memory management");
  const std::size_t initial = initial_bytes(spec);
  if (wants_sanitizing(device, spec)) return make_sanitized(device, initial);
  const std::optional<std::size_t> limit = spec.size("limit");
  auto pool = std::make_shared<Pool>(device, chunk_for(limit));
  pool->set_limit(limit);
  if (!pool->reserve(initial)) fail_to_reserve(device, initial);
  return pool;
}

}  // namespace

Strategy pool_strategy() {
  return {.name = "pool",
          .summary = "Quarry's own stream-ordered pool on virtual memory",
          .options = {initial_option(), sanitize_option()},
          .make = make_pool};
}

}  // namespace quarry::detail
