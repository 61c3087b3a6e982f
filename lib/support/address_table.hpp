#pragma once

#include <bit>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <new>
#include <optional>
#include <utility>

#include "support/arithmetic.hpp"
#include "support/chunked_array.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// Finds a block's record by the block's address. It has no lock.
///
/// No call takes longer for the size of the table, and its memory follows its size both ways. For
/// that it uses linear hashing, which splits or merges one bucket at a time, and it keeps the
/// records side by side: the last one fills the hole that a removed one leaves.
template <class Record>
class AddressTable {
 public:
  [[nodiscard]] std::size_t size() const noexcept { return entries_.size(); }

  /// The records, in no order. Like `find`'s, the result is valid until the table next changes.
  [[nodiscard]] const Record& operator[](std::size_t index) noexcept {
    return entries_[index].record;
  }

  /// Null if there is none.
  [[nodiscard]] Record* find(const void* address) noexcept {
    const Index index = size() != 0 ? link_to(address) : none;
    return index != none ? &entries_[index].record : nullptr;
  }

  /// Adds a record for an address that has none. If it throws, it has not moved from `record`.
  template <class Source>
  Record& add(const void* address, Source&& record) {
    assert(find(address) == nullptr);
    if (size() == none) throw std::bad_alloc();
    if (size() == buckets_.size()) split_bucket();
    Index& first = bucket_of(address);
    Entry& added = entries_.emplace_back(address, first, std::forward<Source>(record));
    first = static_cast<Index>(size() - 1);
    return added.record;
  }

  [[nodiscard]] std::optional<Record> remove(const void* address) noexcept {
    Index* link = size() != 0 ? &link_to(address) : nullptr;
    if (link == nullptr || *link == none) return std::nullopt;
    const Index index = std::exchange(*link, entries_[*link].next);
    // The hole is filled after the result is made, so that the record is moved only once.
    const AtScopeEnd afterwards([&] { fill_hole(index); });
    return std::move(entries_[index].record);
  }

 private:
  using Index = std::uint32_t;
  static constexpr Index none = std::numeric_limits<Index>::max();

  /// A table of up to this many records can fill and empty again with no split or merge.
  static constexpr std::size_t spare_buckets = 1024;

  struct Entry {
    const void* address;
    Index next;  ///< In the same bucket.
    Record record;
  };

  /// The last bits of the hash name the bucket, or one bit fewer if that one is not split off yet.
  Index& bucket_of(const void* address) noexcept {
    const std::size_t half = std::bit_floor(buckets_.size());
    const std::uint64_t bits = hash(reinterpret_cast<std::uintptr_t>(address)) >> 32U;
    const std::size_t bucket = bits & (2 * half - 1);
    return buckets_[bucket < buckets_.size() ? bucket : bucket - half];
  }

  /// The index that leads to the address's entry, or else the `none` that ends its bucket.
  Index& link_to(const void* address) noexcept {
    Index* link = &bucket_of(address);
    while (*link != none && entries_[*link].address != address) link = &entries_[*link].next;
    return *link;
  }

  void fill_hole(Index index) noexcept {
    if (const std::size_t last = size() - 1; index != last) {
      link_to(entries_[last].address) = index;
      entries_[index] = std::move(entries_[last]);
    }
    entries_.pop_back();
    while (buckets_.size() > 2 * size() + spare_buckets) merge_bucket();
  }

  /// Puts a chain of entries into the buckets that they now belong in.
  void link_all(Index first) noexcept {
    while (first != none) {
      Entry& entry = entries_[first];
      first = std::exchange(entry.next, std::exchange(bucket_of(entry.address), first));
    }
  }

  void split_bucket() {
    const std::size_t added = buckets_.size();
    buckets_.emplace_back(none);
    link_all(std::exchange(buckets_[added - std::bit_floor(added)], none));
  }

  void merge_bucket() noexcept {
    const Index first = buckets_[buckets_.size() - 1];
    buckets_.pop_back();
    link_all(first);
  }

  ChunkedArray<Entry> entries_;
  ChunkedArray<Index> buckets_;  // The first entry of each.
};

}  // namespace quarry::detail
