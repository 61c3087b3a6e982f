#include "strategies/slab_pool.hpp"

#include <algorithm>
#include <cassert>

#include "platform/capture.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

// Each slab is a quarter of the pool so far, within these bounds, so that there are few to search.
constexpr std::size_t smallest_slab = 2 * mib;
constexpr std::size_t largest_slab = 256 * mib;

void* pointer_to(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

SlabPool::SlabPool(Device device, std::unique_ptr<SlabSource> source)
    : BuiltinAllocator(device, Accounting::manual,
                       {.host_visible = source->is_host_memory(),
                        .most_kept_bytes = source->frees_wait() ? 0 : SIZE_MAX}),
      source_(std::move(source)) {}

SlabPool::~SlabPool() {
  if (!epoch().alive()) return;
  const ContextGuard guard(epoch());
  const RelaxedCapture relaxed(epoch());
  attempt("wait for a pool's last users", [&] {
    Lock lock(mutex_);
    reclaim_all(lock);
  });
  for (const auto& [start, slab] : slabs_) source_->free(slab.memory);
}

bool SlabPool::reserve(std::size_t bytes) {
  const ContextGuard guard(epoch());
  const RelaxedCapture relaxed(epoch());
  store_.reserve(NodeStore::batch);
  return bytes < SizeBins::size_limit && add_slab(round_up(bytes, granule));
}

void* SlabPool::do_allocate(std::size_t bytes, StreamRef /*stream*/) {
  const std::size_t size = round_up(bytes, granule) + 2 * source_->margin();
  Lock lock(mutex_);
  // Each block may become a hole, and each slab keeps a batch of nodes for each of its two sets.
  store_.reserve(live_blocks_ + freed_.size() + 2 * (slabs_.size() + 1) * NodeStore::batch);
  std::uintptr_t start = take(size);
  if (start == 0) start = take_slowly(lock, size);
  if (start == 0) return nullptr;
  void* block = pointer_to(start + source_->margin());
  source_->on_allocate(slab_of(start).memory, block, bytes);
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_ += bytes);
  ++live_blocks_;
  return block;
}

void SlabPool::do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept {
  source_->on_free(pointer, stream);
  const Range range{reinterpret_cast<std::uintptr_t>(pointer) - source_->margin(),
                    round_up(bytes, granule) + 2 * source_->margin()};
  const std::scoped_lock lock(mutex_);
  live_bytes_ -= bytes;
  --live_blocks_;
  if (attempt("mark a free",
              [&] { freed_.add(range, PendingWork(epoch(), Fence::behind(epoch(), stream))); })) {
    return;
  }
  slab_of(range.start).unfenced.put(range);
  ++unfenced_frees_;
}

void SlabPool::do_trim() {
  Lock lock(mutex_);
  reclaim_all(lock);
  free_idle_slabs(lock);
}

void SlabPool::do_enable_peer_access(Device peer) {
  if (!source_->is_host_memory()) Allocator::do_enable_peer_access(peer);
}

std::uintptr_t SlabPool::take(std::size_t size) noexcept {
  assert(mutex_.is_held());
  for (auto& [start, slab] : slabs_) {
    if (const Range range = slab.free.cut(size, size); !range.empty()) return range.start;
  }
  return 0;
}

std::uintptr_t SlabPool::take_slowly(Lock& lock, std::size_t size) {
  reclaim_finished();
  if (const std::uintptr_t start = take(size)) return start;

  if (is_too_large_to_grow(size)) {
    for (const PendingWork& work : freed_.pending_work()) {
      reclaim_after(work, lock);
      if (const std::uintptr_t start = take(size)) return start;
    }
    free_idle_slabs(lock);
    if (const std::uintptr_t start = take(size)) return start;  // Another thread may have grown it.
  }
  const std::size_t usual = next_slab_size(size);
  return (size < usual && add_slab(usual)) || add_slab(size) ? take(size) : 0;
}

// Nothing else would stop a host that runs ahead of its stream from pinning all of the machine's
// memory. A pool that is large because its live blocks are still gets room for as many again.
bool SlabPool::is_too_large_to_grow(std::size_t size) const noexcept {
  const std::size_t reserved = reserved_bytes();
  return reserved + size > source_->most_bytes_without_waiting() &&
         reserved > 2 * std::max(peak_live_bytes_, size) + largest_slab;
}

// An idle slab that is too small shows that requests are growing, and freeing it would wait for the
// device. So the next one gets room to spare, or each request would leave another slab behind.
std::size_t SlabPool::next_slab_size(std::size_t size) const noexcept {
  const bool requests_grow =
      std::ranges::any_of(slabs_, [](const auto& slab) { return slab.second.is_idle(); });
  const std::size_t most = requests_grow ? std::max(2 * size, largest_slab) : largest_slab;
  return round_up(std::clamp(reserved_bytes() / 4, smallest_slab, most), smallest_slab);
}

bool SlabPool::add_slab(std::size_t size) {
  // The entry is made first. If that failed later, freeing the memory would wait under the lock.
  Slabs spare;
  Slabs::node_type entry = spare.extract(spare.try_emplace(0, size, store_).first);
  return reserved_counter().obtain(size, [&] {
    Slab& slab = entry.mapped();
    slab.memory = source_->allocate(size);
    if (slab.memory.start == nullptr) return false;
    entry.key() = reinterpret_cast<std::uintptr_t>(slab.memory.start);
    slab.free.put({entry.key(), size});
    slabs_.insert(std::move(entry));
    return true;
  });
}

void SlabPool::reclaim_finished() {
  assert(mutex_.is_held());
  freed_.take_finished(Waiting<Range>::all,
                       [&](Range range) { slab_of(range.start).free.put(range); });
}

SlabPool::Slab& SlabPool::slab_of(std::uintptr_t address) noexcept {
  return std::prev(slabs_.upper_bound(address))->second;
}

void SlabPool::reclaim_after(const PendingWork& work, Lock& lock) {
  {
    const Unlocked unlocked(lock);
    work.wait();
  }
  reclaim_finished();
}

void SlabPool::reclaim_all(Lock& lock) {
  for (const PendingWork& work : freed_.pending_work()) reclaim_after(work, lock);

  while (std::ranges::any_of(slabs_, [](auto& slab) { return !slab.second.unfenced.empty(); })) {
    const std::uint64_t frees_before = unfenced_frees_;
    {
      const Unlocked unlocked(lock);
      wait_for_device(epoch());
    }
    if (unfenced_frees_ != frees_before) continue;  // The wait did not cover the latest.
    for (auto& [start, slab] : slabs_) slab.unfenced.move_all_to(slab.free);
  }
}

void SlabPool::free_idle_slabs(Lock& lock) noexcept {
  Slabs idle;
  for (auto next = slabs_.begin(); next != slabs_.end();) {
    const auto slab = next++;
    if (slab->second.is_idle()) idle.insert(slabs_.extract(slab));
  }
  device_frees_.run(lock, [&] {
    for (const auto& [start, slab] : idle) {
      source_->free(slab.memory);
      unreserve(slab.size);
    }
  });
}

}  // namespace quarry::detail
