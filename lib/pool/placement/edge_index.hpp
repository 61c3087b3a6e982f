#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "pool/placement/node_store.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {

/// Finds the node that has an edge, its start or its end, at a given address. It is a hash table
/// chained through the nodes, so adding one needs no memory.
template <std::uintptr_t Node::* Edge, Node* Node::* Next>
class EdgeIndex {
 public:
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
    const std::size_t wanted =
        std::bit_ceil(std::max({nodes * buckets_per_node, sparse, first_buckets}));
    const std::size_t most = std::max(wanted * buckets_per_node, most_sparse_buckets);
    if (wanted <= buckets_.size() && buckets_.size() <= most) return;
    Storage storage(wanted > first_buckets ? new (std::nothrow) Node*[wanted]() : nullptr);
    if (wanted > first_buckets && storage == nullptr) return;
    const std::span<Node*> old = buckets_;
    buckets_ = {storage != nullptr ? storage.get() : first_.data(), wanted};
    shift_ = shift_for(wanted);
    for (Node*& node : old) {
      while (node != nullptr) add(std::exchange(node, node->*Next));
    }
    grown_ = std::move(storage);
  }

  void swap(EdgeIndex& other) noexcept {
    first_.swap(other.first_);
    grown_.swap(other.grown_);
    std::swap(buckets_, other.buckets_);
    std::swap(shift_, other.shift_);
    for (EdgeIndex* index : {this, &other}) {
      if (index->grown_ == nullptr) index->buckets_ = index->first_;
    }
  }

 private:
  using Storage = std::unique_ptr<Node*[]>;  // NOLINT(*-avoid-c-arrays)

  static constexpr std::size_t first_buckets = 64;
  static constexpr std::size_t buckets_per_node = 4;
  // A collision costs a mispredicted branch, so a table that fits the cache anyway is kept sparser.
  static constexpr std::size_t sparse_buckets_per_node = 16;
  static constexpr std::size_t most_sparse_buckets = 1024;

  static constexpr int shift_for(std::size_t buckets) { return std::countl_zero(buckets) + 1; }

  [[nodiscard]] std::size_t bucket_of(std::uintptr_t address) const noexcept {
    return hash(address) >> shift_;
  }

  [[nodiscard]] Node** link_to(std::uintptr_t address) const noexcept {
    Node** link = &buckets_[bucket_of(address)];
    while (*link != nullptr && (*link)->*Edge != address) link = &((*link)->*Next);
    return link;
  }

  std::array<Node*, first_buckets> first_{};
  std::span<Node*> buckets_ = first_;
  int shift_ = shift_for(first_buckets);
  Storage grown_;
};

}  // namespace quarry::detail
