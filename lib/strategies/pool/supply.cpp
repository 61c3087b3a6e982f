#include "strategies/pool/supply.hpp"

#include <algorithm>

#include <quarry/error.hpp>

#include "platform/fence.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// Twice the device leaves room to grow past the gaps that a trim leaves. On the host, addresses
/// cost nothing until they are touched, which lets a laptop replay a large GPU's trace.
std::size_t addresses_for(Device device, std::size_t device_bytes) {
  return std::max(2 * device_bytes, device.is_host() ? std::size_t{256} << 30U : 0);
}

}  // namespace

Supply::Supply(Device device, const Epoch& epoch, std::size_t chunk, Budget& budget,
               NodeStore& store)
    : epoch_(epoch),
      budget_(budget),
      device_bytes_(device.memory().total_bytes),
      pages_(Pages::of(device), device, addresses_for(device, device_bytes_), chunk, store),
      stitches_(pages_) {}

std::uintptr_t Supply::provide(std::size_t size, FreeSet& free, std::size_t peak_live) {
  if (size > device_bytes_) return 0;
  const Range site = pages_.site_for(size, free);
  // A stitch takes nearly as long to make as growth does, and a program whose requests never repeat
  // would pay that for ever. So the more has been stitched, the more the pool may waste: 3% at
  // first.
  const std::size_t tolerated = peak_live + (peak_live + stitches_.idle_bytes()) / 32;
  if (pages_.backed_bytes() + site.size > tolerated && stitches_.idle_count() < 256) {
    const std::size_t missing = shortfall(size, free);
    if (missing + chunk() < site.size) return stitch(size, missing, free);
  }
  return extend(site, size, free);
}

std::uintptr_t Supply::provide_under_pressure(std::size_t size, FreeSet& free) {
  if (size > device_bytes_) return 0;
  if (const std::uintptr_t start = stitches_.reuse(size, free)) return start;
  const Range site = pages_.site_for(size, free);
  const std::size_t missing = shortfall(size, free);
  if (!site.empty() && site.size <= missing) return extend(site, size, free);
  if (stitches_.idle_count() >= 1024 || stitches_.idle_bytes() > 32 * pages_.backed_bytes()) {
    unmap_unused_stitches();
  }
  return stitch(size, missing, free);
}

bool Supply::grow(std::size_t bytes, FreeSet& free) {
  if (!budget_.has_room_for(bytes)) return false;
  for (std::size_t missing = round_up(bytes, chunk()); missing != 0;) {
    const Range site = pages_.any_site(missing);
    if (!back(site, free)) return false;
    missing -= site.size;
  }
  return true;
}

void Supply::release(FreeSet& idle) {
  unmap_unused_stitches();
  for (const Range range : idle.ranges(chunk())) {
    const Range chunks = pages_.chunks_within(range);
    if (chunks.empty()) continue;
    idle.carve(chunks);
    pages_.release(chunks);
    budget_.unreserve(chunks.size);
  }
}

void Supply::open_to(Device peer) {
  if (pages_.open_to(peer)) return;
  throw OutOfMemory(0, peer.to_string() + " has no memory left to map this pool");
}

bool Supply::back(Range site, FreeSet& free) {
  if (site.empty() || !budget_.obtain(site.size, [&] { return pages_.back(site); })) return false;
  free.put(site);
  log(Level::debug, "pool grew by ", site.size, " bytes to ", pages_.backed_bytes());
  return true;
}

std::uintptr_t Supply::extend(Range site, std::size_t size, FreeSet& free) {
  return back(site, free) ? free.cut(size, size).start : 0;
}

std::uintptr_t Supply::stitch(std::size_t size, std::size_t shortfall, FreeSet& free) {
  if (!grow(shortfall, free)) return 0;
  if (const Range hole = free.cut(size, size); !hole.empty()) return hole.start;
  const std::uintptr_t start = stitches_.make(size, free);
  if (start == 0) return 0;
  moved_bytes_ += round_up(size, chunk());
  log(Level::debug, "pool stitched free chunks into a block of ", size, " bytes");
  return start;
}

std::size_t Supply::shortfall(std::size_t size, const FreeSet& free) const {
  const std::size_t needed = round_up(size, chunk());
  return needed - std::min(needed, stitches_.material_in(free));
}

void Supply::unmap_unused_stitches() {
  if (!stitches_.any_unused()) return;
  // A stitch's chunks may be in use again at home while its own last kernel has yet to run.
  wait_for_device(epoch_);
  stitches_.unmap_unused();
}

}  // namespace quarry::detail
