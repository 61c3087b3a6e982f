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
  Record& add(const void* address, Record&& record) {
    assert(find(address) == nullptr);
    if (size() == none) throw std::bad_alloc();
    if (size() == buckets_.size()) split_bucket();
    const auto index = static_cast<Index>(size());
    entries_.push_back({address, none, {}});
    link(index);
    return entries_[index].record = std::move(record);
  }

  [[nodiscard]] std::optional<Record> remove(const void* address) noexcept {
    if (size() == 0) return std::nullopt;
    Index& link = link_to(address);
    if (link == none) return std::nullopt;
    const Index index = std::exchange(link, entries_[link].next);
    std::optional<Record> record(std::move(entries_[index].record));
    if (const std::size_t last = size() - 1; index != last) {
      link_to(entries_[last].address) = index;
      entries_[index] = std::move(entries_[last]);
    }
    entries_.pop_back();
    while (buckets_.size() > 2 * size() + spare_buckets) merge_bucket();
    return record;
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

  void link(Index index) noexcept {
    entries_[index].next = std::exchange(bucket_of(entries_[index].address), index);
  }

  /// Puts a chain of entries into the buckets that they now belong in.
  void link_all(Index first) noexcept {
    while (first != none) link(std::exchange(first, entries_[first].next));
  }

  void split_bucket() {
    const std::size_t added = buckets_.size();
    buckets_.push_back(Index{none});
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
