#include "pool/pool.hpp"

#include <cassert>

#include <quarry/error.hpp>
#include <quarry/spec.hpp>

#include <quarry/detail/alignment.hpp>

#include "support/log.hpp"

namespace quarry::detail {

// No cache has it, not even one without a stream.
constexpr std::uint64_t unknown_key = StreamCache::no_stream - 1;

Pool::Pool(Device device, std::optional<std::size_t> limit, bool lasting_streams, std::size_t spill)
    : BuiltinAllocator(device, Accounting::manual,
                       {.guards_itself = true,
                        .cache_survives_reset = true,
                        .queues_only_waits = true,
                        .aligns_for_textures = true,
                        .has_driver_blocks = !device.is_host()}),
      legacy_key_(legacy_stream_key(device)),
      lasting_streams_(lasting_streams),
      table_(device, limit, reserved_counter(), store_) {
  set_limit(limit);
  reserved_counter().away.spill_limit = spill;
}

Pool::~Pool() {
  // Unmapping does not wait for the kernels that use the memory.
  attempt("wait for a pool's last users", [&] {
    if (epoch().alive()) {
      const ContextGuard guard(epoch());
      do_trim();
    }
  });
  attempt("wait for the device", [&] {
    const std::optional<Epoch> now = Epoch::running(device());
    if (now && !addresses_.chunks().empty()) wait_for_device(*now);
  });
}

// Null for a stream that records an event at each free. The legacy stream does, as under
// `cudaFreeAsync`: programs count on that free's ordering their blocking streams.
inline StreamState* Pool::state_of(StreamRef stream) noexcept {
  const bool records = stream.get() == CU_STREAM_LEGACY && framework_of(stream) == nullptr;
  return records ? nullptr : StreamAccess::state(stream);
}

inline bool Pool::is_promised_to_last(StreamRef stream) const noexcept {
  return lasting_streams_ && !is_default_stream(stream);
}

// `unknown_key` for a stream that records.
inline std::uint64_t Pool::known_key_of(StreamRef stream) const noexcept {
  if (const StreamState* state = state_of(stream)) [[likely]] {
    return state->key();
  }
  // A handle is not reused while its stream lasts. It is far above CUDA's stream IDs.
  if (is_promised_to_last(stream)) {
    return reinterpret_cast<std::uintptr_t>(stream.get()) | std::uint64_t{1} << 62U;
  }
  return unknown_key;
}

inline std::uint64_t Pool::key_of(StreamRef stream) const {
  const std::uint64_t key = known_key_of(stream);
  if (key != unknown_key) return key;
  return stream.get() == CU_STREAM_LEGACY ? legacy_key_ : bare_stream_key(epoch(), stream);
}

template <class Guard, class Use>
[[gnu::always_inline]] inline bool Pool::use_cache(std::uint64_t key, const Use& use) noexcept {
  StreamCache* const cache = caches_.find(key);
  if (cache == nullptr) [[unlikely]] {
    return false;
  }
  const Guard guard(cache->lock);
  return guard && cache->key.load(std::memory_order_relaxed) == key && use(*cache);
}

template <class Guard, auto Take>
[[gnu::always_inline]] inline std::uintptr_t Pool::take_quickly(std::uint64_t key,
                                                                std::size_t size) noexcept {
  std::uintptr_t start = 0;
  use_cache<Guard>(key, [&](StreamCache& cache) {
    if (cache.allocations >= StreamCache::report_period || size < cache.least_fast) [[unlikely]] {
      return false;
    }
    start = (cache.heap.*Take)(size);
    if (start != 0) [[likely]] {
      cache.count_allocation(size);
    }
    return true;
  });
  return start;
}

// This and `do_deallocate` first try what needs no call, and so run a quarter fewer instructions.
void* Pool::do_allocate(std::size_t bytes, StreamRef stream) {
  const std::size_t size = round_up(bytes, granule);
  if (open_zones.load(std::memory_order_relaxed) != 0) [[unlikely]] {
    return allocate_with_lock(size, stream);
  }
  const auto start = take_quickly<BiasedLock::OwnerGuard, &Heap::take>(known_key_of(stream), size);
  return start != 0 ? reinterpret_cast<void*>(start) : allocate_with_lock(size, stream);
}

void* Pool::allocate_with_lock(std::size_t size, StreamRef stream) {
  const std::uint64_t key = current_zone().mark(key_of(stream));
  const auto start = take_quickly<BiasedLock::Guard, &Heap::take>(key, size);
  return start != 0 ? reinterpret_cast<void*>(start) : allocate_slowly(size, stream);
}

void* Pool::allocate_for_texture(std::size_t bytes, StreamRef stream) {
  static_assert(texture_alignment == 2 * granule);
  const std::size_t size = round_up(bytes, granule);
  const std::uint64_t key = current_zone().mark(key_of(stream));
  auto start = take_quickly<BiasedLock::Guard, &Heap::take_even>(key, size);
  if (start == 0) start = reinterpret_cast<std::uintptr_t>(allocate_slowly(size, stream));
  if (start % texture_alignment == 0) return reinterpret_cast<void*>(start);

  // A free would record an event, which on the legacy stream orders the blocking ones.
  const auto put = [&](StreamCache& cache) { return cache.put({start, size}); };
  if (!use_cache<BiasedLock::Guard>(key, put)) deallocate_slowly({start, size}, stream);
  start = reinterpret_cast<std::uintptr_t>(allocate_slowly(size + granule, stream));
  if (start == 0) return nullptr;
  Rollback rollback([&] { do_deallocate(reinterpret_cast<void*>(start), size + granule, stream); });
  const Request request = begin_request(stream, size);
  rollback.commit();
  request.cache.count_bytes(-static_cast<std::int64_t>(granule));
  return reinterpret_cast<void*>(aliases_.keep_even(request, {start, size + granule}));
}

void Pool::do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept {
  const Range block{reinterpret_cast<std::uintptr_t>(pointer), round_up(bytes, granule)};
  const auto put = [&](StreamCache& cache) {
    return cache.pending_frees == nullptr && cache.put(block);
  };
  if (!use_cache<BiasedLock::OwnerGuard>(known_key_of(stream), put)) [[unlikely]] {
    deallocate_with_lock(block, stream);
  }
}

void Pool::deallocate_with_lock(Range block, StreamRef stream) noexcept {
  const auto put = [&](StreamCache& cache) {
    if (!cache.put(block)) return false;
    cache.note_busy(epoch(), stream, block);
    cache.note_use(epoch(), stream);
    return true;
  };
  std::uint64_t key = unknown_key;
  attempt("identify a stream", [&] { key = key_of(stream); });
  if (!use_cache<BiasedLock::Guard>(key, put)) deallocate_slowly(block, stream);
}

// A request about a `live_block` works in that block's arena, whichever the stream's own is.
Request Pool::begin_request(StreamRef stream, std::size_t size, std::uintptr_t live_block) {
  std::uint64_t key = key_of(stream);
  StreamState* state = state_of(stream);
  PoolLock lock(mutexes_);
  ++slow_requests_;
  if (state == nullptr && is_promised_to_last(stream)) {
    auto known = lasting_.find(key);
    if (known == lasting_.end()) {
      known = lasting_.emplace(key, StreamState::open(device(), epoch(), stream, false)).first;
    }
    state = StreamAccess::state(known->second);
  }
  Arena* arena =
      live_block != 0 ? arena_under(live_block) : &arenas_.of(current_zone(), arena_of(stream));
  if (arena == nullptr) throw InvalidArgument("the pointer is not a live block of this pool");
  key ^= std::uint64_t{arena->kind ^ arena_of(stream)} << 56U;  // No stream's key has these bits.
  key = arena->zone.mark(key);
  if (caches_.existing(key) == nullptr) handover_.sweep();
  StreamCache& cache = caches_.of(key, *arena, stream, state);
  cache.last_request = slow_requests_;
  cache.last_search.reset();
  caches_.make_room_for_frees_of(cache);
  return {std::move(lock), cache, stream, size, addresses_.class_of(size)};
}

Arena* Pool::arena_under(std::uintptr_t live_block) noexcept {
  const Owner owner = addresses_.owner_at(aliases_.home_of(live_block));
  return owner != AddressMap::in_alias ? &arenas_[owner / class_count] : nullptr;
}

bool Pool::deallocate_unused(StrategyBlock freed, const AllocatingStream& origin) noexcept {
  const Range block{address_of(freed.pointer), round_up(freed.bytes, granule)};
  std::uint64_t key = known_key_of(origin.stream);
  if (key == unknown_key)
    key = origin.stream.get() == CU_STREAM_LEGACY ? legacy_key_ : origin.bare_key;
  const PoolLock lock(mutexes_);
  Arena& arena = arenas_[general_arena];
  if (arena_under(block.start) != &arena) return false;
  // Its cache is retired only once its frees are over.
  if (StreamCache* cache = caches_.existing(key)) {
    const std::scoped_lock cache_lock(cache->lock);
    if (cache->pending_frees == nullptr) return false;
    bool is_busy = false;
    aliases_.visit_homes(block,
                         [&](Range home) { is_busy = is_busy || cache->is_busy(home, epoch()); });
    if (is_busy) {
      cache->count_free(block.size);
      aliases_.free_into(*cache, block);
      cache->last_search.reset();
      return true;
    }
  }
  caches_.count_free_without_cache(block.size);
  aliases_.free_unused(block, arena.idle);
  return true;
}

bool Pool::has_chunk_at(std::uintptr_t address) {
  if (addresses_.owner_at(address) != AddressMap::in_alias) return true;
  const PoolLock lock(mutexes_);
  return aliases_.contains(address);
}

bool Pool::is_asleep(StrategyBlock block) {
  if (Residence::a_wake_was_queued) residence_.wait_for_arrival_at(address_of(block.pointer));
  return reserved_counter().away.asleep != 0 &&
         residence_.has_chunk_in(Place::nowhere, {address_of(block.pointer), block.bytes});
}

unsigned Pool::region_of(std::uintptr_t live_block) {
  // Most blocks need no lock.
  if (addresses_.owner_at(live_block) < arena_kinds * class_count) return no_region;
  const PoolLock lock(mutexes_);
  const Arena* arena = arena_under(live_block);
  return arena != nullptr ? arena->zone.region : no_region;
}

void Pool::deallocate_slowly(Range block, StreamRef stream) noexcept {
  bool gives_back = false;
  const bool is_freed = attempt("order a free on its stream", [&] {
    Request request = begin_request(stream, block.size, block.start);
    const Arena& arena = request.cache.arena;
    gives_back = arena.zone.is_spilled && note_spilled_free(block);
    if (!arena.holds_segments()) request.cache.count_free(block.size);
    if (!release_segment(request, block)) aliases_.free(request, block);
  });
  if (!is_freed) free_without_stream(block);
  if (gives_back && !epoch().forbids_calls()) {
    attempt("give back host memory", [&] {
      const ContextGuard guard(epoch());
      give_back(0, Growth::From::spilled_arenas);
    });
  }
}

void Pool::free_after_reset(StrategyBlock block) noexcept {
  free_without_stream(
      {reinterpret_cast<std::uintptr_t>(block.pointer), round_up(block.bytes, granule)});
}

void Pool::free_without_stream(Range block) noexcept {
  const PoolLock lock(mutexes_);
  Arena* arena = arena_under(block.start);
  if (arena == nullptr) return;
  Heap& heap = handover_.unfenced(*arena);
  if (!arena->holds_segments()) caches_.count_free_without_cache(block.size);
  if (arena->zone.is_spilled) --spilled_blocks_;
  if (addresses_.owner_at(block.start) != AddressMap::in_alias) return heap.put(block);
  aliases_.free(block, heap, StreamCache::no_stream, PendingWork(epoch()));
}

// Calls `take` until it has found memory, with waits for the device in between if it asks for them.
template <class Take>
void* Pool::serve(StreamRef stream, std::size_t size, std::uintptr_t live_block, const Take& take) {
  std::optional<PendingWork> arrival;
  for (std::size_t waits = 0;; ++waits) {
    std::optional<PendingWork> awaited;
    {
      Request request = begin_request(stream, size, live_block);
      Arena& arena = request.cache.arena;
      arena.require_open();
      if (arena.arrival && !arena.arrival->is_finished()) {
        arrival = arena.arrival;
        break;
      }
      arena.arrival.reset();
      request.has_waited = waits != 0;
      assert(slow_requests_ < next_check_ || invariants_hold(request.cache.heap, arena));
      reserve_nodes(request);
      table_.lacked_addresses = false;
      if (const std::uintptr_t start = take(request)) {
        search_.note_served(request);
        return reinterpret_cast<void*>(start);
      }
      awaited = std::move(request.awaited);
    }
    if (!awaited || waits == most_waits) return nullptr;
    awaited->wait();
  }
  arrival->wait();
  return serve(stream, size, live_block, take);
}

void* Pool::allocate_slowly(std::size_t size, StreamRef stream) {
  epoch().require("allocator");
  if (initial_bytes_ != 0 && arenas_[arena_of(stream)].exportable() == Exportable::yes &&
      current_zone().number() == 0) {
    const FrameworkStream& kind = arena_of(stream) == tensors_arena ? for_tensors : for_arrays;
    reserve_for(StreamState::open(device(), epoch(), stream.get(), false, kind),
                initial_bytes_.exchange(0));
  }
  return serve(stream, size, 0, [&](Request& request) {
    // The fast path may have been left only because a report was due.
    std::uintptr_t start = size < request.cache.least_fast ? 0 : request.cache.heap.take(size);
    if (start == 0) {
      start = request.cache.arena.is_separate() ? take_separately(request) : search_.take(request);
    }
    // Segments are no part of the demand that the pool grows for.
    if (start != 0 && !request.cache.arena.holds_segments()) request.cache.count_allocation(size);
    return start;
  });
}

// The fast path copies a small block sooner than the slow path could extend it.
// A spilled block is copied, since there may be room on the device by now.
InPlace Pool::when_to_resize(StrategyBlock block) {
  if (reserved_counter().away.spill_limit != 0) {
    const PoolLock lock(mutexes_);
    const Arena* arena = arena_under(address_of(block.pointer));
    if (arena != nullptr && arena->zone.is_spilled) return InPlace::never;
  }
  return block.bytes > policy.largest_block[1] ? InPlace::always : InPlace::if_short;
}

void* Pool::resize(StrategyBlock block, std::size_t bytes, const Stream& stream) {
  const Range old{reinterpret_cast<std::uintptr_t>(block.pointer), round_up(block.bytes, granule)};
  const std::size_t size = round_up(bytes, granule);
  if (size == old.size) return block.pointer;
  const ContextGuard guard(epoch());
  if (current_zone().is_spilled) return resize_by_spilling(old, size, stream);
  return serve(stream, size, old.start,
               [&](Request& request) { return resizer_.resize(request, old); });
}

// A free needs at most one node for each chunk of its block, and must find them there. A block for
// a texture may also have left a gap beside it. Pending frees split ranges at pages too.
void Pool::reserve_nodes(Request& request) {
  caches_.report(request.cache);
  const std::size_t pieces = request.cache.pending_frees != nullptr
                                 ? reserved_bytes() / addresses_.page()
                                 : addresses_.chunks().size();
  store_.reserve(2 * (caches_.live_blocks() + pieces) +
                 2 * caches_.queue().size() *
                     (StreamCache::report_period + 2 * class_count * NodeStore::batch));
}

void Pool::do_enable_peer_access(Device peer) {
  PoolLock lock(mutexes_);
  lock.lock_mapping();
  if (table_.open_to(lock, peer)) return;
  throw OutOfMemory(0, peer.to_string() + " has no memory left to map this pool");
}

bool Pool::reserve(std::size_t bytes) {
  initial_bytes_ = bytes;
  return growth_.could_hold(bytes, bytes) && reserve_for(Stream::legacy(device()), bytes);
}

// Nothing may have been freed on `stream`.
bool Pool::reserve_for(const Stream& stream, std::size_t bytes) {
  const ContextGuard guard(epoch());
  const ZoneScope first({});
  Request request = begin_request(stream, bytes);
  request.begin_mapping();
  reserve_nodes(request);
  if (arena_of(stream) != general_arena) bytes = growth_.release_useless(request);
  const bool is_reserved = growth_.add_chunks(request, bytes);
  request.cache.heap.move_all_to(request.cache.arena.idle);
  return is_reserved;
}

BlockChunks Pool::chunks_under(StrategyBlock bytes) {
  if (!can_export_chunks(device())) return {};
  const auto start = reinterpret_cast<std::uintptr_t>(bytes.pointer);
  const PoolLock lock(mutexes_);
  const Arena* arena = arena_under(start);
  if (arena == nullptr || arena->exportable() == Exportable::no) return {};
  if (arena->is_in_transit) arena->require_open();
  const std::vector<Mapping::Slot> slots = aliases_.slots_under({start, bytes.bytes});
  BlockChunks result{.chunks = {}, .offset = start - slots.front().addresses.start};
  for (const auto& [addresses, chunk] : slots) {
    if (chunk->place == Place::nowhere) arena->require_open();
    result.chunks.push_back({addresses.size, chunk->handle});
    std::shared_ptr<void> loan = chunk->lent.lock();
    chunk->lent = result.loans.emplace_back(loan != nullptr ? loan : std::make_shared<bool>());
  }
  return result;
}

std::string Pool::describe_unusable_memory(std::size_t requested) {
  const PoolLock lock(mutexes_);
  if (table_.lacked_addresses) return " The process is out of addresses: see ulimit -v.";
  const std::size_t reserved = reserved_bytes();
  const std::size_t live = std::min(caches_.live_bytes(), reserved);
  if (reserved - live < requested) return "";
  std::string text = " The " + format_size(reserved - live) +
                     " that is free lies in gaps, in chunks that live blocks pin: ";
  for (unsigned size_class = 0; size_class < class_count; ++size_class) {
    std::size_t bytes = 0;
    for (const Arena& arena : arenas_)
      bytes += addresses_.bytes_of(arena.idle.owner_of(size_class));
    text += size_class + 1 < class_count
                ? "blocks of up to " + format_size(addresses_.largest_block(size_class)) + " pin " +
                      format_size(bytes) + ", "
                : "and larger ones pin " + format_size(bytes);
  }
  return text + ". Free those that live long, or allocate them together.";
}

}  // namespace quarry::detail
