#pragma once

#include <array>
#include <cstddef>
#include <set>

#include "accounting/reserved_counter.hpp"
#include "pool/mapper.hpp"
#include "pool/stream_cache.hpp"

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

  /// Whether the limit and the device are large enough for a `total` of bytes, of which `block` are
  /// in one block. It needs no mutex.
  [[nodiscard]] bool could_hold(std::size_t total, std::size_t block) const noexcept;

  /// Where to grow for a hole of `size` bytes in the request's own heap. There may be no such place
  /// although `add_chunks` has room.
  [[nodiscard]] AddressMap::Site site_for(const Request& request, std::size_t size);

  /// Grows at `site`, and returns that hole, which is in no heap; empty if there is no memory.
  /// `one_block` is how much of it is known to go to one block, and so may be one large chunk.
  [[nodiscard]] Range grow(Request& request, const AddressMap::Site& site,
                           std::size_t one_block = 0);

  /// Adds at least `bytes` of new chunks to the request's own heap, wherever there is room for
  /// them. False if there is no memory.
  [[nodiscard]] bool add_chunks(Request& request, std::size_t bytes, std::size_t one_block = 0);

  /// Moves whole chunks from the shared heap into `taken`, until at most `most` bytes are left. It
  /// leaves those whose home address is in `still_mapped`.
  void take_free_chunks(std::size_t most, const std::set<std::uintptr_t>& still_mapped,
                        Chunks& taken);

  /// Gives such chunks back to the device. It needs only the mapping mutex.
  void release(const Chunks& chunks) noexcept;

  std::uint64_t chunks_created = 0;
  bool is_at_limit = false;  ///< Whether the last attempt to grow failed.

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
