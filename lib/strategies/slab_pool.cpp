#include "strategies/slab_pool.hpp"

#include <algorithm>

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
    : BuiltinAllocator(device, Accounting::manual, {.host_visible = source->is_host_memory()}),
      source_(std::move(source)) {}

SlabPool::~SlabPool() {
  if (!epoch().alive()) return;
  const ContextGuard guard(epoch());
  const RelaxedCapture relaxed(epoch());
  attempt("wait for a pool's last users", [&] { reclaim_all(); });
  for (const auto& [start, slab] : slabs_) source_->free(pointer_to(start));
}

bool SlabPool::reserve(std::size_t bytes) {
  const ContextGuard guard(epoch());
  const RelaxedCapture relaxed(epoch());
  store_.reserve(NodeStore::batch);
  return bytes < SizeBins::size_limit && add_slab(round_up(bytes, granule));
}

void* SlabPool::do_allocate(std::size_t bytes, StreamRef /*stream*/) {
  const std::size_t size = round_up(bytes, granule) + 2 * source_->margin();
  const std::scoped_lock lock(mutex_);
  // Each block may become a hole, and each slab keeps a batch of nodes for each of its two sets.
  store_.reserve(live_blocks_ + pending_.size() + 2 * (slabs_.size() + 1) * NodeStore::batch);
  std::uintptr_t start = take(size);
  if (start == 0) start = take_slowly(size);
  if (start == 0) return nullptr;
  void* block = pointer_to(start + source_->margin());
  source_->on_allocate(pointer_to(slab_of(start).first), block, bytes);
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
              [&] { pending_.push_back({range, Fence::behind(epoch(), stream)}); })) {
    return;
  }
  slab_of(range.start).second.unfenced.put(range);
}

void SlabPool::do_trim() {
  const std::scoped_lock lock(mutex_);
  reclaim_all();
  free_idle_slabs();
}

void SlabPool::do_enable_peer_access(Device peer) {
  if (!source_->is_host_memory()) Allocator::do_enable_peer_access(peer);
}

void SlabPool::free_idle_slabs() noexcept {
  for (auto next = slabs_.begin(); next != slabs_.end();) {
    const auto slab = next++;
    if (slab->second.free.bytes() != slab->second.size) continue;
    source_->free(pointer_to(slab->first));
    unreserve(slab->second.size);
    slabs_.erase(slab);
  }
}

std::uintptr_t SlabPool::take(std::size_t size) noexcept {
  for (auto& [start, slab] : slabs_) {
    if (const Range range = slab.free.cut(size, size); !range.empty()) return range.start;
  }
  return 0;
}

std::uintptr_t SlabPool::take_slowly(std::size_t size) {
  reclaim_finished();
  if (const std::uintptr_t start = take(size)) return start;

  // Nothing else would stop a host that runs ahead of its stream, or whose requests keep growing,
  // from pinning all of the machine's memory.
  const std::size_t reserved = reserved_bytes();
  if (reserved > 2 * std::max(peak_live_bytes_, size) + largest_slab) {
    while (!pending_.empty()) {
      const Pending& oldest = pending_.front();
      oldest.fence->wait();
      slab_of(oldest.range.start).second.free.put(oldest.range);
      pending_.pop_front();
      if (const std::uintptr_t start = take(size)) return start;
    }
    free_idle_slabs();
  }
  const std::size_t usual =
      round_up(std::clamp(reserved / 4, smallest_slab, largest_slab), smallest_slab);
  return (size < usual && add_slab(usual)) || add_slab(size) ? take(size) : 0;
}

bool SlabPool::add_slab(std::size_t size) {
  return reserved_counter().obtain(size, [&] {
    void* memory = source_->allocate(size);
    if (memory == nullptr) return false;
    Rollback rollback([&] { source_->free(memory); });
    const auto start = reinterpret_cast<std::uintptr_t>(memory);
    slabs_.try_emplace(start, size, store_).first->second.free.put({start, size});
    rollback.commit();
    return true;
  });
}

void SlabPool::reclaim_finished() {
  for (auto next = pending_.begin(); next != pending_.end();) {
    const auto block = next++;
    if (!block->fence->passed()) continue;
    slab_of(block->range.start).second.free.put(block->range);
    pending_.erase(block);
  }
}

void SlabPool::reclaim_all() {
  for (const Pending& block : pending_) block.fence->wait();
  reclaim_finished();
  for (auto& [start, slab] : slabs_) {
    if (slab.unfenced.empty()) continue;
    wait_for_device(epoch());
    slab.unfenced.move_all_to(slab.free);
  }
}

std::map<std::uintptr_t, SlabPool::Slab>::value_type& SlabPool::slab_of(
    std::uintptr_t address) noexcept {
  return *std::prev(slabs_.upper_bound(address));
}

}  // namespace quarry::detail
