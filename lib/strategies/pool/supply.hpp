#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/budget.hpp"
#include "platform/epoch.hpp"
#include "strategies/pool/stitches.hpp"

namespace quarry::detail {

/// Makes room for a block that fits in no hole, by growing the pool or by stitching free chunks
/// together, and gives idle chunks back. It needs the pool's mutex, except where noted.
class Supply {
 public:
  Supply(Device device, const Epoch& epoch, std::size_t chunk, Budget& budget, NodeStore& store);

  /// Whether a block lies at its memory's home addresses, or in a stitch. Needs no mutex.
  [[nodiscard]] bool at_home(std::uintptr_t start) const noexcept {
    return pages_.home().contains(start);
  }

  /// All the memory that stitches have ever been made of. Needs no mutex.
  [[nodiscard]] std::uint64_t moved_bytes() const noexcept { return moved_bytes_; }

  [[nodiscard]] std::size_t chunk() const noexcept { return pages_.chunk(); }

  /// A block of `size` bytes from `free` and new memory, or 0. It grows where that keeps the pool
  /// close to `peak_live` bytes, and stitches otherwise.
  [[nodiscard]] std::uintptr_t provide(std::size_t size, FreeSet& free, std::size_t peak_live);

  /// The same at any cost in time, with the least new memory.
  [[nodiscard]] std::uintptr_t provide_under_pressure(std::size_t size, FreeSet& free);

  /// The new memory that a stitch of `size` bytes would need, beyond the whole chunks of `free`.
  [[nodiscard]] std::size_t shortfall(std::size_t size, const FreeSet& free) const;

  /// A block from a stitch that is already there, or 0.
  [[nodiscard]] std::uintptr_t reuse_stitch(std::size_t size, FreeSet& free) {
    return stitches_.reuse(size, free);
  }

  /// Frees a block that is not `at_home`.
  void put_stitched(Range block, FreeSet& free) noexcept { stitches_.put(block, free); }

  /// Adds `bytes` of new memory to `free`, in whole chunks and anywhere. False if it ran out.
  [[nodiscard]] bool grow(std::size_t bytes, FreeSet& free);

  /// Gives every whole chunk of `idle` back to the device.
  void release(FreeSet& idle);

  void open_to(Device peer);

 private:
  bool back(Range site, FreeSet& free);
  std::uintptr_t extend(Range site, std::size_t size, FreeSet& free);
  std::uintptr_t stitch(std::size_t size, std::size_t shortfall, FreeSet& free);
  void unmap_unused_stitches();

  Epoch epoch_;
  Budget& budget_;
  std::size_t device_bytes_;
  PageMap pages_;
  Stitches stitches_;
  std::atomic<std::uint64_t> moved_bytes_{0};
};

}  // namespace quarry::detail
