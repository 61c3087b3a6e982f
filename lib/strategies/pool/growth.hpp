#pragma once

#include <array>
#include <cstddef>

#include "core/reserved_counter.hpp"
#include "strategies/pool/mapper.hpp"
#include "strategies/pool/stream_cache.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Adds chunks to the pool and takes them away. It needs the pool's mutex and its mapping mutex.
/// `WasteRules` decides whether to.
class Growth {
 public:
  Growth(Device device, AddressMap& addresses, Mapper& mapper, ReservedCounter& reserved,
         Heap& shared);
  ~Growth();

  Growth(const Growth&) = delete;
  Growth& operator=(const Growth&) = delete;

  /// Whether the limit and the device are large enough for a total of `bytes`. It needs no mutex.
  [[nodiscard]] bool could_hold(std::size_t bytes) const noexcept;

  /// Where to grow for a hole of `size` bytes in the request's own heap.
  [[nodiscard]] AddressMap::Site site_for(const Request& request, std::size_t size);

  /// Grows at `site`, and returns that hole, which is in no heap; empty if there is no memory.
  /// `one_block` is how much of it is known to go to one block, and so may be one large chunk.
  [[nodiscard]] Range grow(Request& request, const AddressMap::Site& site,
                           std::size_t one_block = 0);

  /// Takes whole chunks out of the idle shared heap until at most `most` bytes are reserved, and
  /// unlocks `lock` to give them back to the device.
  void shrink(std::unique_lock<Mutex>& lock, std::size_t most);

  std::uint64_t chunks_created = 0;
  bool is_at_limit = false;  ///< Whether the last attempt to grow failed.
  bool is_out_of_addresses = false;

 private:
  struct Growing {
    const ThreadSlot* thread = nullptr;
    std::uintptr_t end = 0;
  };

  AddressMap& addresses_;
  Mapper& mapper_;
  ReservedCounter& reserved_;
  Heap& shared_;
  const std::size_t device_bytes_;
  const std::size_t most_addresses_;
  std::array<Growing, class_count> last_growth_{};
};

}  // namespace quarry::detail
