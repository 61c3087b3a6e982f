// The pool's blocks that no search is made for: those that spill to the host, and the segments of
// PyTorch's own allocator.

#include <quarry/spec.hpp>

#include "pool/pool.hpp"
#include "support/log.hpp"

namespace quarry::detail {

// A segment is one chunk, as the `cudaMalloc` that it stands for was one allocation. NCCL and
// network cards take no other.
std::uintptr_t Pool::take_separately(Request& request) {
  const Zone zone = request.cache.arena.zone;
  const bool is_segment = request.cache.arena.holds_segments();
  std::uintptr_t start = is_segment ? 0 : handover_.take_safe(request);
  if (start == 0) {
    const ContextGuard guard(epoch());
    request.begin_mapping();
    start = growth_.take_new(request, zone.is_spilled ? Place::spilled : Place::device,
                             is_segment ? request.size : policy.most_large_chunk);
  }
  if (start == 0 || !zone.is_spilled) return start;
  ++spilled_blocks_;
  if (!std::exchange(has_spilled_, true)) {
    log(Level::error, device().to_string(), " or its limit is full, so up to ",
        format_size(reserved_counter().away.spill_limit),
        " of new blocks spill to host memory, which is many times slower");
  }
  return start;
}

// The caller has waited for its users.
bool Pool::release_segment(Request& request, Range block) {
  const Arena& arena = request.cache.arena;
  if (!arena.holds_segments()) return false;
  request.lock_mapping();
  if (!arena.can_release()) return false;
  table_.release(request, {addresses_.chunk_at(block.start)});
  return true;
}

// Giving back waits for the device, so it is put off until half of the memory has been freed.
bool Pool::note_spilled_free(Range block) noexcept {
  const bool is_on_host = addresses_.chunk_at(block.start)->place == Place::spilled;
  if (is_on_host) freed_spilled_bytes_ += block.size;
  const bool is_half = is_on_host && 2 * freed_spilled_bytes_ >= reserved_counter().away.spilled;
  if (--spilled_blocks_ != 0 && !is_half) return false;
  freed_spilled_bytes_ = 0;
  return true;
}

void* Pool::resize_by_spilling(Range old, std::size_t size, const Stream& stream) {
  const ZoneScope spilled({.region = region_of(old.start), .is_spilled = true});
  void* const pointer = allocate_for_texture(size, stream);
  if (pointer == nullptr) return nullptr;
  Rollback rollback([&] { do_deallocate(pointer, size, stream); });
  table_.pages().move_contents(address_of(pointer), old.start, std::min(old.size, size), 0, stream);
  rollback.commit();
  do_deallocate(reinterpret_cast<void*>(old.start), old.size, stream);
  return pointer;
}

}  // namespace quarry::detail
