#pragma once

#include "pool/search.hpp"

namespace quarry::detail {

/// Changes the size of a live block without room for a second one. A block grows into the addresses
/// after it, or else through an alias of its own chunks and some free ones. It needs the pool's
/// mutex.
class Resizer {
 public:
  Resizer(const Search::Parts& parts, Search& search) noexcept
      : parts_(parts), addresses_(parts.table.addresses()), search_(search) {}

  /// Gives `block` the request's size, and returns its start from now on; or 0, with nothing
  /// changed.
  [[nodiscard]] std::uintptr_t resize(Request& request, Range block);

 private:
  Range take_aligned_like(Request& request, Range block);
  std::uintptr_t copy(Request& request, Range block);
  std::uintptr_t enlarge(Request& request, Range block);
  std::uintptr_t extend(Request& request, Range block, std::size_t most_added);
  bool extend_at_home(Request& request, Range block, std::size_t most_added);

  const Search::Parts parts_;
  AddressMap& addresses_;
  Search& search_;
};

}  // namespace quarry::detail
