#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "platform/pages.hpp"
#include "strategies/pool/free_set.hpp"

namespace quarry::detail {

/// The pool's home addresses, and the chunks of physical memory behind them. Each call does all of
/// its job or, when it fails or throws, none of it.
class PageMap {
 public:
  /// Reserves `address_bytes` of addresses for `device`. `chunk` is a power of two.
  PageMap(std::unique_ptr<Pages> pages, Device device, std::size_t address_bytes, std::size_t chunk,
          NodeStore& store);
  ~PageMap();

  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;

  [[nodiscard]] Range home() const noexcept { return home_; }
  [[nodiscard]] std::size_t chunk() const noexcept { return chunk_; }
  [[nodiscard]] std::size_t backed_bytes() const noexcept { return chunks_.size() * chunk_; }

  /// The whole chunks inside `range`.
  [[nodiscard]] Range chunks_within(Range range) const noexcept;

  /// The fewest unbacked chunks that would make, with the ranges of `free` on either side, a hole
  /// of `size` bytes. Empty if no place is wide enough.
  [[nodiscard]] Range site_for(std::size_t size, const FreeSet& free) const;

  /// Some unbacked chunks, at most `bytes` of them. Empty if there are none.
  [[nodiscard]] Range any_site(std::size_t bytes) const;

  /// Puts new memory behind a site. False if the device is full.
  [[nodiscard]] bool back(Range site);

  /// Gives whole, idle chunks back to the device.
  void release(Range chunks) noexcept;

  /// Maps the backed chunks of `parts` a second time, end to end, at new addresses.
  [[nodiscard]] std::optional<Range> alias(std::span<const Range> parts);

  /// Unmaps all but the first `size` bytes of an `alias`, which ends it if that is none.
  void shorten_alias(std::uintptr_t start, std::size_t size) noexcept;

  /// Says that the contents of whole chunks now count at their other address.
  void vacate(Range chunks) noexcept { pages_->vacate(chunks.start, chunks.size); }

  /// Opens all memory, present and future, to `peer`. False if the device is full.
  [[nodiscard]] bool open_to(Device peer);

 private:
  struct Alias {
    Range mapped;
    std::size_t address_bytes;
  };

  bool open(Range range);
  void unmap(Range range) noexcept;
  void release_chunks(Range range) noexcept;

  std::unique_ptr<Pages> pages_;
  std::size_t chunk_;
  std::vector<Device> users_;
  FreeSet unbacked_;
  std::unordered_map<std::uintptr_t, Pages::Chunk> chunks_;
  std::map<std::uintptr_t, Alias> aliases_;
  Range home_;
};

}  // namespace quarry::detail
