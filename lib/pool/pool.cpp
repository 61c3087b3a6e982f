#include "pool/pool.hpp"

#include <cassert>

#include <quarry/detail/alignment.hpp>
#include <quarry/error.hpp>
#include <quarry/spec.hpp>

#include "requests/recovery.hpp"

namespace quarry::detail {

using Threads = Handover::Threads;
using Waiting = Handover::Waiting;

// No cache has it, not even one without a stream.
constexpr std::uint64_t unknown_key = StreamCache::no_stream - 1;

Pool::Pool(Device device, std::optional<std::size_t> limit, bool lasting_streams)
    : BuiltinAllocator(device, Accounting::manual,
                       {.guards_itself = true,
                        .cache_survives_reset = true,
                        .queues_only_waits = true,
                        .aligns_for_textures = true}),
      legacy_key_(StreamAccess::state(Stream::legacy(device))->key()),
      lasting_streams_(lasting_streams),
      mapper_(device),
      addresses_(std::max(policy.chunk_size(0, 0, limit), mapper_.pages().granularity()), store_) {
  set_limit(limit);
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
    if (now && reserved_bytes() != 0) wait_for_device(*now);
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
    if (cache.allocations >= policy.report_period || size < cache.least_fast) [[unlikely]] {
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
  const auto start = take_quickly<BiasedLock::OwnerGuard, &Heap::take>(known_key_of(stream), size);
  return start != 0 ? reinterpret_cast<void*>(start) : allocate_with_lock(size, stream);
}

void* Pool::allocate_with_lock(std::size_t size, StreamRef stream) {
  const auto start = take_quickly<BiasedLock::Guard, &Heap::take>(key_of(stream), size);
  return start != 0 ? reinterpret_cast<void*>(start) : allocate_slowly(size, stream);
}

void* Pool::allocate_for_texture(std::size_t bytes, StreamRef stream) {
  static_assert(texture_alignment == 2 * granule);
  const std::size_t size = round_up(bytes, granule);
  auto start = take_quickly<BiasedLock::Guard, &Heap::take_even>(key_of(stream), size);
  if (start == 0) start = reinterpret_cast<std::uintptr_t>(allocate_slowly(size, stream));
  if (start % texture_alignment == 0) return reinterpret_cast<void*>(start);

  do_deallocate(reinterpret_cast<void*>(start), size, stream);
  start = reinterpret_cast<std::uintptr_t>(allocate_slowly(size + granule, stream));
  if (start == 0) return nullptr;
  Rollback rollback([&] { do_deallocate(reinterpret_cast<void*>(start), size + granule, stream); });
  const Request request = begin_request(stream, size);
  rollback.commit();
  request.cache.count_bytes(-static_cast<std::int64_t>(granule));
  // An alias is aligned, and frees all that it was made with.
  if (addresses_.class_at(start) == AddressMap::in_alias) return reinterpret_cast<void*>(start);
  request.cache.note_use(epoch(), stream);
  return reinterpret_cast<void*>(request.cache.heap.keep_even({start, size + granule}));
}

void Pool::do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept {
  const Range block{reinterpret_cast<std::uintptr_t>(pointer), round_up(bytes, granule)};
  const auto put = [&](StreamCache& cache) { return cache.put(block); };
  if (!use_cache<BiasedLock::OwnerGuard>(known_key_of(stream), put)) [[unlikely]] {
    deallocate_with_lock(block, stream);
  }
}

void Pool::deallocate_with_lock(Range block, StreamRef stream) noexcept {
  const auto put = [&](StreamCache& cache) {
    if (!cache.put(block)) return false;
    cache.note_use(epoch(), stream);
    return true;
  };
  std::uint64_t key = unknown_key;
  attempt("identify a stream", [&] { key = key_of(stream); });
  if (!use_cache<BiasedLock::Guard>(key, put)) deallocate_slowly(block, stream);
}

Request Pool::begin_request(StreamRef stream, std::size_t size) {
  const std::uint64_t key = key_of(stream);
  StreamState* state = state_of(stream);
  std::unique_lock lock(mutex_);
  ++slow_requests_;
  if (state == nullptr && is_promised_to_last(stream)) {
    auto known = lasting_.find(key);
    if (known == lasting_.end()) {
      known = lasting_.emplace(key, StreamState::open(device(), epoch(), stream, false)).first;
    }
    state = StreamAccess::state(known->second);
  }
  if (!caches_.contains(key)) handover_.sweep();
  StreamCache& cache = caches_.of(key, state);
  cache.last_request = slow_requests_;
  return {std::move(lock), cache, stream, size};
}

void Pool::deallocate_slowly(Range block, StreamRef stream) noexcept {
  const bool is_aliased = addresses_.class_at(block.start) == AddressMap::in_alias;
  const bool is_freed = attempt("order a free on its stream", [&] {
    const Request request = begin_request(stream, block.size);
    StreamCache& cache = request.cache;
    cache.count_free(block.size);
    cache.note_use(epoch(), stream);
    is_aliased ? aliases_.free(block.start, cache.heap, cache.pending_work(epoch()))
               : cache.heap.put(block);
  });
  if (is_freed) return;
  const std::scoped_lock lock(mutex_);
  Heap& heap = handover_.unfenced();
  caches_.count_free_without_cache(block.size);
  is_aliased ? aliases_.free(block.start, heap, PendingWork(epoch())) : heap.put(block);
}

void* Pool::allocate_slowly(std::size_t size, StreamRef stream) {
  epoch().require("allocator");
  for (std::size_t waits = 0;; ++waits) {
    std::optional<PendingWork> awaited;
    {
      Request request = begin_request(stream, size);
      request.has_waited = waits != 0;
      if (const auto start = take_slowly(request)) return reinterpret_cast<void*>(start);
      awaited = std::move(request.awaited);
    }
    if (!awaited || waits == policy.shortage_waits) return nullptr;
    awaited->wait();
  }
}

std::uintptr_t Pool::take_slowly(Request& request) {
  const std::size_t size = request.size;
  assert(slow_requests_ < next_check_ ||
         invariants_hold({&request.cache.heap, &handover_.shared()}));
  reserve_nodes(request);

  // The fast path may have been left only because a report was due.
  std::uintptr_t start = size >= request.cache.least_fast ? request.cache.heap.take(size) : 0;
  if (start == 0) start = take_without_mapping(request);
  if (start == 0) {
    std::unique_lock mapping(mapping_mutex_, std::try_to_lock);
    if (!mapping) {
      request.unlocked([&] { mapping.lock(); });
      start = take_without_mapping(request);
    }
    const ContextGuard guard(epoch());
    if (start == 0) start = take_with_mapping(request);
  }
  if (handover_.takes_gaps && slow_requests_ % policy.report_period == 0) update_sharing();
  request.cache.least_fast =
      handover_.is_sharing() && !request.cache.is_frameworks() ? policy.largest_block[0] + 1 : 0;
  if (start != 0) request.cache.count_allocation(size);
  return start;
}

// A free needs at most one node for each chunk of its block, and must find them there. A block for
// a texture may also have left a gap beside it.
void Pool::reserve_nodes(Request& request) {
  caches_.report(request.cache);
  store_.reserve(2 * (caches_.live_blocks() + addresses_.chunks().size()) +
                 2 * caches_.queue().size() *
                     (policy.report_period + 2 * class_count * NodeStore::batch));
}

// Streams stop taking each other's gaps once the pool has room, or has outgrown that stage.
void Pool::update_sharing() {
  const std::size_t reserved = reserved_bytes();
  const double roomy = growth_.is_at_limit ? policy.roomy_at_limit : policy.roomy;
  handover_.is_tight =
      static_cast<double>(reserved) < roomy * static_cast<double>(caches_.live_bytes());
  handover_.takes_gaps = handover_.is_tight && reserved < 2 * reserved_at_gaps_;
}

std::uintptr_t Pool::take_without_mapping(Request& request) {
  if (const auto start = handover_.take_safe(request)) return start;
  const std::size_t reserved = reserved_bytes();
  // A request that can never fit must not empty the other streams' caches.
  const bool is_large = request.size > reserved / policy.chunks_in_pool;
  if (is_large && !growth_.could_hold(caches_.live_bytes() + request.size, request.size)) return 0;
  const bool has_room = request.size <= reserved_counter().room();
  if (!has_room || !rules_.grows_before_handover(reserved, request.size)) {
    const Threads threads = handover_.is_sharing() ? Threads::all : Threads::own;
    if (const auto start = handover_.take_finished(request, threads)) return start;
  }
  if (!has_room || !rules_.grows_before_interrupting(reserved, request.size)) {
    const auto start = handover_.take_one_range(request, Threads::others, Waiting::never);
    if (start != 0) return start;
  }
  return take_joined(request);
}

std::uintptr_t Pool::take_with_mapping(Request& request) {
  mapper_.lacked_addresses = false;
  const std::size_t live = caches_.live_bytes() + request.size;
  if (!growth_.could_hold(live, request.size)) return 0;
  auto new_peak = rules_.expect_live(live, caches_.live_blocks());
  const std::uintptr_t start = take_in_order_of_cost(request);
  if (start != 0) new_peak.commit();
  return start;
}

// Each step costs more time than the one before, and `rules_` say how far to grow in its place.
std::uintptr_t Pool::take_in_order_of_cost(Request& request) {
  const std::size_t reserved = reserved_bytes();
  const std::size_t streams = caches_.queue().size();
  const AddressMap::Site site = growth_.site_for(request, request.size);
  if (rules_.grows_before_handover(reserved, request.size) ||
      rules_.grows_before_interrupting(reserved, request.size) ||
      rules_.grows_before_moving(reserved, site.missing)) {
    if (const auto start = take_grown(request, site)) return start;
  }

  if (const auto start = handover_.take_finished(request, Threads::all)) return start;
  if (const auto start =
          take_rearranged(request, rules_.grows_before_sharing(reserved, site.missing)))
    return start;

  if (request.size_class == 0 && streams > 1 && !handover_.takes_gaps &&
      !request.cache.is_frameworks()) {
    update_sharing();
    handover_.takes_gaps = true;
    reserved_at_gaps_ = reserved;
    if (const auto start = handover_.take_finished(request, Threads::all)) return start;
  }
  if (rules_.grows_before_searching(reserved, site.missing)) {
    if (const auto start = take_rearranged(request, true)) return start;
  }

  // Programs count on their streams' not waiting for each other while there is room to grow.
  const Waiting waiting = waiting_in_a_shortage(request);
  if (waiting == Waiting::never || reserved_counter().room() >= addresses_.page()) {
    if (const auto start = take_from_all_streams(request, Waiting::never)) return start;
  }
  if (waiting == Waiting::allowed) {
    if (const auto start = take_from_all_streams(request, waiting)) return start;
  }
  if (!request_is_optional) handover_.await_the_rest(request, waiting);
  return 0;
}

// A framework's stream 0 may be a green context's, which is out of reach, so the host waits
// instead. Nothing waits for memory that the caller can do without.
Waiting Pool::waiting_in_a_shortage(const Request& request) noexcept {
  return request.cache.is_frameworks() || request_is_optional ? Waiting::never : Waiting::allowed;
}

std::uintptr_t Pool::take_from_all_streams(Request& request, Waiting waiting) {
  caches_.sort_by_age();
  if (const auto start = handover_.take_one_range(request, Threads::all, waiting)) return start;
  for (std::size_t left = std::min(caches_.queue().size() - 1, policy.busy_streams);
       left != 0 && handover_.gather_next_stream(request, waiting); --left) {
    if (const auto start = take_rearranged(request, false)) return start;
  }
  if (rules_.grows_before_merging(reserved_bytes(),
                                  growth_.site_for(request, request.size).missing)) {
    if (const auto start = take_rearranged(request, true)) return start;
  }

  handover_.merge_all(request, waiting);
  if (const auto start = handover_.take_safe(request, FreeSet::all)) return start;
  if (const auto start = take_rearranged(request, false)) return start;
  if (const auto start = take_from_any_class(request)) return start;
  return take_rearranged(request, true);
}

// Joins the ranges that are safe on the request's stream, and tries them and the aliases over them.
std::uintptr_t Pool::take_joined(Request& request) {
  handover_.gather(request);
  const Range block = request.own().cut(request.size, request.size, policy.fit_search);
  return !block.empty() ? block.start : aliases_.reuse(request);
}

// Uses free chunks of any class, in place, moved or through an alias, and may grow by what they
// lack.
std::uintptr_t Pool::take_rearranged(Request& request, bool may_grow) {
  if (const auto start = take_joined(request)) return start;
  if (const auto start = handover_.take_converted(request)) return start;

  const std::size_t present = aliases_.chunk_bytes_in(request.cache.heap);
  if (present < request.size) {
    if (!may_grow) return 0;
    const AddressMap::Site site = growth_.site_for(request, request.size);
    const std::size_t lacking = request.size - present;
    // An alias has to save more than a chunk to be worth making.
    if (!site.gap.empty() && site.missing <= lacking + policy.least_chunk[request.size_class]) {
      if (const auto start = take_grown(request, site); start != 0 || present == 0) return start;
    }
    if (!growth_.add_chunks(request, lacking)) return 0;
    if (const auto start = request.own().cut(request.size, request.size).start) return start;
  }
  // Any one chunk holds such a block, and `Heap::put_block` relies on its not being aliased.
  if (request.size <= addresses_.page()) return handover_.take_converted(request);
  const bool has_room_for_alias = aliases_.retire_some(request, reserved_bytes());
  if (!aliases_.pay_off() || present < request.size / policy.moved_divisor) {
    if (const auto start = mover_.take(request, reserved_bytes())) return start;
  }
  if (has_room_for_alias) return aliases_.make(request, reserved_bytes());
  return may_grow ? take_grown(request, growth_.site_for(request, request.size)) : 0;
}

// Left until late, since the block then pins a chunk that is not of its size.
std::uintptr_t Pool::take_from_any_class(Request& request) {
  for (unsigned size_class = 0; size_class < class_count; ++size_class) {
    for (Heap* source : {&request.cache.heap, &handover_.shared()}) {
      if (const auto start = source->of_class(size_class).cut(request.size, request.size).start)
        return start;
    }
  }
  return 0;
}

std::uintptr_t Pool::take_grown(Request& request, const AddressMap::Site& site) {
  rules_.note_growth(site.missing);
  const Range hole = growth_.grow(request, site);
  if (hole.empty()) return 0;
  // What the stream has no use for is shared, unless it ends in a range that is the stream's own.
  const Range kept{hole.start, site.right != 0
                                   ? hole.size
                                   : std::min(hole.size, std::max(request.run(), site.left))};
  request.cache.taken_bytes += kept.size;
  if (kept.size > request.size) request.own().put(kept.after(request.size));
  if (kept.size < hole.size)
    handover_.shared().of_class(request.size_class).put(hole.after(kept.size));
  return hole.start;
}

void Pool::trim_to(std::size_t kept_bytes) {
  std::unique_lock lock(mutex_);
  const std::size_t most = kept_bytes != 0 ? caches_.live_bytes() + kept_bytes : 0;
  if (kept_bytes != 0 && reserved_bytes() <= most) return;
  std::vector<PendingWork> pending = handover_.fence_all();
  aliases_.list_pending_work(pending);
  mover_.list_pending_work(pending);
  // Memory that another thread sets aside meanwhile needs a later wait, and this trim's with it.
  for (std::size_t waits = 0; waits < policy.shortage_waits; ++waits) {
    lock.unlock();
    for (const PendingWork& work : std::exchange(pending, {})) work.wait();
    lock.lock();
    handover_.list_unfenced_work(pending);
    if (pending.empty()) break;
  }
  lock.unlock();

  const std::scoped_lock mapping(mapping_mutex_);
  lock.lock();
  handover_.collect_all();
  handover_.takes_gaps = false;
  assert(invariants_hold({&handover_.shared()}));
  // All under one lock, or an alias that is freed in between could outlast its chunks.
  std::vector<UnusedMapping> unused;
  Chunks chunks;
  const Rollback give_back([&] {
    lock.unlock();
    for (const UnusedMapping& each : unused) mapper_.unmap(each.mapped, each.addresses);
    growth_.release(chunks);
  });
  aliases_.take_finished(unused);
  mover_.take_finished(unused);
  growth_.take_free_chunks(most, aliases_.homes(), chunks);
}

void Pool::do_enable_peer_access(Device peer) {
  const std::scoped_lock mapping(mapping_mutex_);
  std::vector<Range> mapped;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [start, chunk] : addresses_.chunks()) mapped.push_back({start, chunk.size});
    aliases_.list_mapped(mapped);
  }
  if (mapper_.open_to(peer, mapped)) return;
  throw OutOfMemory(0, peer.to_string() + " has no memory left to map this pool");
}

bool Pool::reserve(std::size_t bytes) {
  const ContextGuard guard(epoch());
  const std::scoped_lock mapping(mapping_mutex_);
  if (!growth_.could_hold(bytes, bytes)) return false;
  store_.reserve(policy.report_period);
  Request request = begin_request(Stream::legacy(device()), bytes);
  const Range range = growth_.grow(request, growth_.site_for(request, bytes));
  if (!range.empty()) handover_.shared().of_class(request.size_class).put(range);
  return !range.empty();
}

std::string Pool::describe_unusable_memory(std::size_t requested) {
  const std::scoped_lock lock(mutex_);
  if (mapper_.lacked_addresses) return " The process is out of addresses: see ulimit -v.";
  const std::size_t reserved = reserved_bytes();
  const std::size_t live = std::min(caches_.live_bytes(), reserved);
  if (reserved - live < requested) return "";
  std::array<std::size_t, class_count> by_class{};
  for (const auto& [start, chunk] : addresses_.chunks())
    by_class.at(addresses_.class_at(start)) += chunk.size;
  return " The " + format_size(reserved - live) +
         " that is free lies in gaps, in chunks that live blocks pin: blocks of up to " +
         format_size(policy.largest_block[0]) + " pin " + format_size(by_class[0]) +
         ", blocks of up to " + format_size(policy.largest_block[1]) + " pin " +
         format_size(by_class[1]) + ", and larger ones pin " + format_size(by_class[2]) +
         ". Free those that live long, or allocate them together.";
}

}  // namespace quarry::detail
