#include "requests/driver_blocks.hpp"

#include <algorithm>
#include <iterator>

#include <quarry/detail/alignment.hpp>

#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "requests/idle_allowance.hpp"
#include "support/arithmetic.hpp"
#include "support/lazy.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t driver_page = 2 * mib;

/// Waste of this part of the device or the limit is cheap. Blocks that serve smaller requests may
/// have that much to spare in all, and so much may be held beyond twice the peak.
constexpr std::size_t waste_parts = 256;

constexpr bool shares_a_page(std::size_t size) { return size <= driver_page / 2; }

/// What the driver rounds a request to.
constexpr std::size_t size_for(std::size_t bytes) {
  return round_up(bytes, shares_a_page(bytes) ? texture_alignment : driver_page);
}

/// A large block's key is odd, so that it is no shared page's.
constexpr std::uintptr_t key_of_pages(std::uintptr_t start, std::size_t size) {
  return shares_a_page(size) ? start / driver_page * driver_page : start + 1;
}

/// For a count that is written under a lock, and so needs no atomic instruction.
void add_to(std::atomic<std::size_t>& count, std::size_t amount) noexcept {
  count.store(count.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

DriverBlocks::Index& DriverBlocks::index() noexcept {
  static constinit Lazy<Index> instance;
  return instance.get();
}

// Blocks are left only where no CUDA call works, as in a forked child.
DriverBlocks::~DriverBlocks() {
  if (held_bytes_ == 0) return;
  const BiasedLock::Guard guard(index().lock);
  for (Blocks* blocks : {&live_, &idle_}) {
    while (!blocks->empty()) forget(blocks->begin());
  }
}

std::optional<DriverBlocks::Blocks::iterator> DriverBlocks::find(
    const void* pointer) const noexcept {
  const auto found = index().by_address.find(address_of(pointer));
  if (found == index().by_address.end() || found->second->owner != this) return std::nullopt;
  return found->second;
}

void* DriverBlocks::allocate(std::size_t bytes) {
  if (void* pointer = reuse(bytes)) return pointer;
  const std::size_t size = size_for(bytes);
  if (!shares_a_page(size) && size > reserved_.room()) return nullptr;
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  if (const Device device = epoch_.ordinal(); device_bytes_ == 0) {
    // Without memory pools, no block could be given back while the program's kernels run.
    most_idle_bytes_ = device.properties().memory_pools ? idle_allowance(device) : 0;
    device_bytes_ = device.memory().total_bytes;
  }
  CUdeviceptr start = 0;
  if (!had_memory(driver.cuMemAlloc(&start, size), "allocating device memory")) return nullptr;
  Rollback rollback([&] { driver.cuMemFree(start); });
  if (!add(start, bytes)) return nullptr;
  rollback.commit();
  return reinterpret_cast<void*>(start);
}

void* DriverBlocks::reuse(std::size_t bytes) noexcept {
  const std::size_t size = size_for(bytes);
  const BiasedLock::Guard guard(index().lock);
  const auto fit = by_size_.lower_bound(size);
  if (fit == by_size_.end()) return nullptr;
  const std::size_t spare = fit->first - size;
  if (spare != 0 && (spare > size || spare_bytes_ + spare > most_spare_bytes())) return nullptr;
  const Blocks::iterator block = fit->second;
  block->entry = by_size_.extract(fit);
  add_to(idle_block_bytes_, -block->size);
  live_.splice(live_.end(), idle_, block);
  start_use(*block, bytes);
  return reinterpret_cast<void*>(block->start);
}

// False if the limit has no room for it.
bool DriverBlocks::add(std::uintptr_t start, std::size_t bytes) {
  Blocks added(1);
  Block& block = added.front();
  block.owner = this;
  block.start = start;
  block.size = size_for(bytes);
  block.entry = BySize{{block.size, added.begin()}}.extract(block.size);

  const BiasedLock::Guard guard(index().lock);
  auto& by_address = index().by_address;
  // Code that no hook sees has freed any earlier block at this address.
  if (const auto old = by_address.find(start); old != by_address.end()) {
    old->second->owner->forget(old->second);
  }
  by_address.emplace(start, added.begin());
  const std::uintptr_t key = key_of_pages(start, block.size);
  Rollback rollback([&] {
    by_address.erase(start);
    pages_.erase(key);
  });
  Pages& pages = pages_[key];
  if (pages.blocks == 0) {
    pages.bytes = round_up(block.size, driver_page);
    if (!reserved_.obtain_separate(pages.bytes, [] { return true; })) return false;
    add_to(held_bytes_, pages.bytes);
  }
  rollback.commit();
  ++pages.blocks;
  block.pages = &pages;
  live_.splice(live_.end(), added);
  start_use(block, bytes);
  return true;
}

bool DriverBlocks::deallocate(void* pointer) noexcept {
  if (held_bytes_ == 0) return false;
  std::size_t kept_bytes = 0;
  {
    const BiasedLock::Guard guard(index().lock);
    const std::optional<Blocks::iterator> found = find(pointer);
    if (!found) return false;
    const auto block = *found;
    const std::size_t most_idle = most_idle_bytes_;
    if (block->is_reusable && block->size <= most_idle) {
      block->freed_in_period = period_;
      end_use(*block);
      idle_.splice(idle_.end(), live_, block);
      add_to(idle_block_bytes_, block->size);
      // Among its size it is first, so that the next request gets it and the others grow old.
      block->place = by_size_.insert(by_size_.lower_bound(block->size), std::move(block->entry));
      kept_bytes =
          std::min(most_idle, (2 * peak_used_bytes_) + device_share(waste_parts) - used_bytes_);
      if (withheld_bytes() <= kept_bytes) return true;
    }
  }
  kept_bytes != 0 ? void(release_idle(kept_bytes)) : release(pointer, nullptr);
  return true;
}

// With no stream, it waits for the device.
void DriverBlocks::release(void* pointer, CUstream stream) noexcept {
  {
    const BiasedLock::Guard guard(index().lock);
    const std::optional<Blocks::iterator> found = find(pointer);
    if (!found) return;
    forget(*found);
  }
  if (!epoch_.alive()) return;
  const ContextGuard guard(stream == nullptr ? epoch_.context() : nullptr);
  const RelaxedCapture relaxed(epoch_);
  check_quietly(stream == nullptr ? driver.cuMemFree(address_of(pointer))
                                  : driver.cuMemFreeAsync(address_of(pointer), stream),
                "free device memory");
}

// Forgets the block that has been idle longest, and returns its start. 0 unless that is surplus.
template <class IsSurplus>
CUdeviceptr DriverBlocks::take_oldest(const IsSurplus& is_surplus) noexcept {
  const BiasedLock::Guard guard(index().lock);
  if (idle_.empty() || !is_surplus(idle_.front())) return 0;
  const CUdeviceptr start = idle_.front().start;
  forget(idle_.begin());
  return start;
}

// With 0 it also forgets the peak.
bool DriverBlocks::release_idle(std::size_t kept_bytes) noexcept {
  if (held_bytes_ == 0) return false;
  const auto flushing = flushes_.begin();
  if (const BiasedLock::Guard guard(index().lock); kept_bytes == 0) peak_used_bytes_ = used_bytes_;
  const auto is_surplus = [&](const Block& /*block*/) { return withheld_bytes() > kept_bytes; };
  CUdeviceptr start = take_oldest(is_surplus);
  if (start == 0) return false;
  // A reset has freed them already.
  const Epoch epoch = epoch_.alive() ? epoch_ : Epoch();
  const ContextGuard guard(epoch);
  const RelaxedCapture relaxed(epoch);
  for (; start != 0; start = take_oldest(is_surplus)) {
    if (!epoch.is_host()) check_quietly(driver.cuMemFree(start), "free device memory");
  }
  return true;
}

// `cuMemFree` would wait for the device, and stop every thread's launches meanwhile. A free in the
// order of an empty stream does neither, and the memory is back once that has been waited for.
void DriverBlocks::release_without_waiting(Idle which, CUstream empty_stream) {
  const std::uint64_t period = which == Idle::for_a_period ? period_++ : ++period_;
  const auto is_surplus = [&](const Block& block) { return block.freed_in_period < period; };
  const auto flushing = flushes_.begin();
  bool has_freed = false;
  while (const CUdeviceptr start = take_oldest(is_surplus)) {
    check_quietly(driver.cuMemFreeAsync(start, empty_stream), "free device memory");
    has_freed = true;
  }
  if (has_freed) wait_for_stream(epoch_, empty_stream);
}

DriverBlocks::State DriverBlocks::look_up(std::uintptr_t address, Reuse reuse) noexcept {
  const BiasedLock::Guard guard(index().lock);
  const auto after = index().by_address.upper_bound(address);
  if (after == index().by_address.begin()) return State::foreign;
  Block& block = *std::prev(after)->second;
  if (address - block.start >= block.size) return State::foreign;
  if (block.asked_bytes == 0) return State::idle;
  if (reuse == Reuse::never) block.is_reusable = false;
  return State::live;
}

void DriverBlocks::start_use(Block& block, std::size_t bytes) noexcept {
  block.asked_bytes = bytes;
  spare_bytes_ += block.size - size_for(bytes);
  add_to(live_bytes_, bytes);
  if (block.pages->live_blocks++ == 0) add_to(used_bytes_, block.pages->bytes);
  peak_used_bytes_ = std::max<std::size_t>(peak_used_bytes_, used_bytes_);
}

void DriverBlocks::end_use(Block& block) noexcept {
  const std::size_t bytes = std::exchange(block.asked_bytes, 0);
  spare_bytes_ -= block.size - size_for(bytes);
  add_to(live_bytes_, -bytes);
  if (--block.pages->live_blocks == 0) add_to(used_bytes_, -block.pages->bytes);
}

void DriverBlocks::forget(Blocks::iterator block) noexcept {
  const bool is_idle = block->asked_bytes == 0;
  is_idle ? void(by_size_.erase(block->place)) : end_use(*block);
  if (is_idle) add_to(idle_block_bytes_, -block->size);
  if (--block->pages->blocks == 0) {
    add_to(held_bytes_, -block->pages->bytes);
    reserved_.unreserve_separate(block->pages->bytes);
    pages_.erase(key_of_pages(block->start, block->size));
  }
  index().by_address.erase(block->start);
  (is_idle ? idle_ : live_).erase(block);
}

std::size_t DriverBlocks::most_spare_bytes() const noexcept {
  return std::min(most_idle_bytes_.load(), device_share(waste_parts));
}

std::size_t DriverBlocks::device_share(std::size_t parts) const noexcept {
  return std::min(reserved_.limit().value_or(SIZE_MAX), device_bytes_.load()) / parts;
}

}  // namespace quarry::detail
