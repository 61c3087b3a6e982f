#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "pool/placement/node_store.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {

/// Finds the node that has an edge, its start or its end, at a given address. It is a hash table
/// chained through the nodes, so adding one needs no memory.
///
/// It grows and shrinks one bucket at a time (linear hashing), so no call has to visit every node.
template <std::uintptr_t Node::* Edge, Node* Node::* Next>
class EdgeIndex {
 public:
  EdgeIndex() = default;
  ~EdgeIndex() {
    if (buckets_ != first_.data()) std::free(static_cast<void*>(buckets_));  // NOLINT(*-no-malloc)
  }

  EdgeIndex(const EdgeIndex&) = delete;
  EdgeIndex& operator=(const EdgeIndex&) = delete;

  [[nodiscard]] Node* find(std::uintptr_t address) const noexcept { return *link_to(address); }

  /// Starts loading the bucket of `address`.
  void prefetch(std::uintptr_t address) const noexcept {
    __builtin_prefetch(&buckets_[bucket_of(address)]);
  }

  void add(Node* node) noexcept {
    Node*& head = buckets_[bucket_of(node->*Edge)];
    node->*Next = head;
    head = node;
  }

  void remove(const Node* node) noexcept { *link_to(node->*Edge) = node->*Next; }

  /// Removes and returns the node at `address`, if there is one.
  Node* extract(std::uintptr_t address) noexcept {
    Node** link = link_to(address);
    Node* node = *link;
    if (node != nullptr) *link = node->*Next;
    return node;
  }

  /// Sizes the table for `nodes` nodes. Without host memory, the chains just get longer.
  void resize(std::size_t nodes) noexcept {
    const std::size_t sparse = std::min(nodes * sparse_buckets_per_node, most_sparse_buckets);
    while (count_ < std::max(nodes * buckets_per_node, sparse)) {
      if (count_ > mask_ && !set_capacity(2 * count_)) return;
      const std::size_t halved = count_++ & (mask_ >> 1U);
      buckets_[count_ - 1] = nullptr;
      add_again(halved);
    }
    while (count_ > std::max(2 * nodes * buckets_per_node, most_sparse_buckets)) {
      add_again(--count_);
      if (count_ == (mask_ + 1) / 2) set_capacity(count_);
    }
  }

  void swap(EdgeIndex& other) noexcept {
    first_.swap(other.first_);
    std::swap(buckets_, other.buckets_);
    std::swap(count_, other.count_);
    std::swap(mask_, other.mask_);
    for (EdgeIndex* index : {this, &other}) {
      if (index->mask_ < first_buckets) index->buckets_ = index->first_.data();
    }
  }

 private:
  static constexpr std::size_t first_buckets = 64;
  static constexpr std::size_t buckets_per_node = 4;
  // A collision costs a mispredicted branch, so a table that fits the cache anyway is kept sparser.
  static constexpr std::size_t sparse_buckets_per_node = 16;
  static constexpr std::size_t most_sparse_buckets = 1024;

  // A bucket that does not exist yet is still part of the one with its top bit clear.
  [[nodiscard]] std::size_t bucket_of(std::uintptr_t address) const noexcept {
    const std::size_t bucket = __builtin_bswap64(hash(address)) & mask_;
    return bucket < count_ ? bucket : bucket & (mask_ >> 1U);
  }

  [[nodiscard]] Node** link_to(std::uintptr_t address) const noexcept {
    Node** link = &buckets_[bucket_of(address)];
    while (*link != nullptr && (*link)->*Edge != address) link = &((*link)->*Next);
    return link;
  }

  void add_again(std::size_t bucket) noexcept {
    Node* node = std::exchange(buckets_[bucket], nullptr);
    while (node != nullptr) add(std::exchange(node, node->*Next));
  }

  // `realloc` moves a large table's pages, where `new` would have to copy them. A small table gets
  // a new place, so that it pins no part of what it had when it was large.
  // NOLINTBEGIN(*-no-malloc, *-owning-memory)
  bool set_capacity(std::size_t capacity) noexcept {
    void* old = buckets_ != first_.data() ? static_cast<void*>(buckets_) : nullptr;
    const bool is_small = capacity <= most_sparse_buckets;
    auto** moved =
        static_cast<Node**>(std::realloc(is_small ? nullptr : old, capacity * sizeof(Node*)));
    if (moved == nullptr && capacity > mask_) return false;
    mask_ = capacity - 1;
    if (moved == nullptr) return true;
    if (is_small) {
      std::copy_n(buckets_, count_, moved);
      std::free(old);
    }
    buckets_ = moved;
    return true;
  }
  // NOLINTEND(*-no-malloc, *-owning-memory)

  std::array<Node*, first_buckets> first_{};
  Node** buckets_ = first_.data();
  std::size_t count_ = first_buckets;
  std::size_t mask_ = first_buckets - 1;  // One less than the buckets that there is room for.
};

}  // namespace quarry::detail
