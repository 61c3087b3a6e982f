#include "harness/host_heap.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <limits>
#include <new>

namespace quarry::test {
namespace {

thread_local std::size_t allocations = 0;
thread_local std::size_t first_failure = 0;
thread_local std::size_t last_failure = 0;
thread_local int exemptions = 0;
std::atomic<std::ptrdiff_t> live_blocks = 0;

void* allocate(std::size_t bytes, std::size_t alignment) {
  if (exemptions == 0) ++allocations;
  if (exemptions == 0 && allocations >= first_failure && allocations <= last_failure) {
    throw std::bad_alloc();
  }
  void* pointer = nullptr;
  if (posix_memalign(&pointer, std::max(alignment, sizeof(void*)), bytes) != 0) {
    throw std::bad_alloc();
  }
  if (exemptions == 0) live_blocks.fetch_add(1, std::memory_order_relaxed);
  return pointer;
}

void release(void* pointer) noexcept {
  if (pointer != nullptr && exemptions == 0) live_blocks.fetch_sub(1, std::memory_order_relaxed);
  std::free(pointer);
}

}  // namespace

std::size_t host_allocations() { return allocations; }

std::ptrdiff_t live_host_blocks() { return live_blocks.load(std::memory_order_relaxed); }

FailingHostAllocation::FailingHostAllocation(std::size_t k, Afterwards afterwards)
    : first_(allocations + k) {
  first_failure = first_;
  last_failure =
      afterwards == Afterwards::recovers ? first_ : std::numeric_limits<std::size_t>::max();
}

FailingHostAllocation::~FailingHostAllocation() { last_failure = 0; }

HostHeapExemption::HostHeapExemption() { ++exemptions; }

HostHeapExemption::~HostHeapExemption() { --exemptions; }

}  // namespace quarry::test

// The array forms call these, or are a sanitizer's own.
using quarry::test::allocate;
using quarry::test::release;

void* operator new(std::size_t bytes) { return allocate(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<std::size_t>(alignment));
}
void* operator new(std::size_t bytes, const std::nothrow_t& tag) noexcept {
  return operator new(bytes, std::align_val_t{alignof(std::max_align_t)}, tag);
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
  try {
    return operator new(bytes, alignment);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}
void operator delete(void* pointer) noexcept { release(pointer); }
void operator delete(void* pointer, std::size_t) noexcept { release(pointer); }
void operator delete(void* pointer, std::align_val_t) noexcept { release(pointer); }
void operator delete(void* pointer, std::size_t, std::align_val_t) noexcept { release(pointer); }
