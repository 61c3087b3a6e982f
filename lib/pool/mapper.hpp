#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "platform/pages.hpp"
#include "pool/placement/address_map.hpp"

namespace quarry::detail {

/// Addresses that no block and no work uses: an idle alias, the end of a live one, or an old home.
struct UnusedMapping {
  Range mapped;
  Range addresses{};  ///< Those to free, if any.
};

/// Makes the pool's slow calls to the device. Each does all of its job or, when it fails or throws,
/// none of it. It needs the pool's mapping mutex.
class Mapper {
 public:
  explicit Mapper(Device device) : pages_(Pages::of(device)), users_{device} {}

  [[nodiscard]] Pages& pages() const noexcept { return *pages_; }

  /// The most addresses to reserve beyond need at a time. Under `ulimit -v`, the rest of the
  /// program needs its addresses too.
  [[nodiscard]] static std::size_t address_share();

  /// Reserves `wanted` bytes of addresses or, where the process may not have them, as few as
  /// `least`. Both are multiples of `page`. Empty if that fails too.
  [[nodiscard]] Range reserve_addresses(std::size_t least, std::size_t wanted, std::size_t page);

  /// Backs `range` with new chunks of up to `chunk_size`. None if the device is full.
  [[nodiscard]] Chunks create(Range range, std::size_t chunk_size);

  /// Unmaps chunks from their home addresses, and gives them back to the device.
  void release(const Chunks& chunks) noexcept;

  /// Maps the chunks whose home addresses are `homes` again, end to end from `start` on.
  [[nodiscard]] bool map_again(std::uintptr_t start, std::span<const Range> homes,
                               const Chunks& chunks);

  /// Unmaps `mapped` and frees `addresses`. Either may be empty.
  void unmap(Range mapped, Range addresses = {}) noexcept;

  /// Opens what is `mapped` now, and all that is mapped later, to `peer`.
  [[nodiscard]] bool open_to(Device peer, std::span<const Range> mapped);

  std::atomic<std::uint64_t> moved_bytes{0};   ///< What `map_again` has mapped,
  std::atomic<std::uint64_t> chunks_moved{0};  ///< and in how many chunks.
  std::atomic<bool> lacked_addresses{false};   ///< Set when `reserve_addresses` fails.

 private:
  bool open(Range range);

  std::unique_ptr<Pages> pages_;
  std::vector<Device> users_;
};

}  // namespace quarry::detail
