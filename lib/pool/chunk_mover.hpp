#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "pool/aliases.hpp"

namespace quarry::detail {

/// Makes a hole for a large block by moving free chunks to new home addresses, beside a free range.
///
/// That maps only what the range lacks, where an alias maps the whole block. But unlike an alias it
/// is of no use when the request comes again. It needs the pool's mutex and its mapping mutex.
class ChunkMover {
 public:
  ChunkMover(const Epoch& epoch, AddressMap& addresses, Mapper& mapper, Aliases& aliases,
             WasteRules& rules) noexcept
      : epoch_(epoch), addresses_(addresses), mapper_(mapper), aliases_(aliases), rules_(rules) {}
  ~ChunkMover();

  ChunkMover(const ChunkMover&) = delete;
  ChunkMover& operator=(const ChunkMover&) = delete;

  /// A block from the whole chunks of the request's own heap, or 0.
  [[nodiscard]] std::uintptr_t take(Request& request, std::size_t reserved);

  /// Adds the work that may use the old homes. It needs only the pool's mutex.
  void list_pending_work(std::vector<PendingWork>& pending) const;

  /// Moves the old homes that no work uses into `unused`. They must be unmapped before the mapping
  /// mutex is unlocked.
  void take_finished(std::vector<UnusedMapping>& unused);

 private:
  /// Stays mapped until the work that was queued before its chunk moved has finished.
  struct OldHome {
    Range mapped;
    PendingWork last_use;
  };

  template <class Unmap>
  void retire_finished(std::size_t most_bytes, std::size_t most_busy, const Unmap& unmap);

  const Epoch epoch_;
  AddressMap& addresses_;
  Mapper& mapper_;
  Aliases& aliases_;
  WasteRules& rules_;
  std::vector<OldHome> old_homes_;  // The oldest is first.
  std::size_t old_bytes_ = 0;
};

}  // namespace quarry::detail
