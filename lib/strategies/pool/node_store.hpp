#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace quarry::detail {

/// One free range, in the three lists of its `FreeSet`.
struct alignas(64) Node {
  std::uintptr_t start;
  std::uintptr_t end;
  Node* next_by_start;
  Node* next_by_end;
  Node* next_in_bin;
  Node** link_in_bin;  ///< The pointer that leads here.
  unsigned bin;
};

/// Supplies nodes without ever calling `malloc`, since a free needs one and must not fail. It
/// reserves addresses for all of them at the start; the kernel adds pages as they are first used.
class NodeStore {
 public:
  /// Room for 16 million separate holes, in 1 GiB of addresses.
  static constexpr std::size_t capacity = std::size_t{1} << 24U;

  NodeStore();
  ~NodeStore();

  NodeStore(const NodeStore&) = delete;
  NodeStore& operator=(const NodeStore&) = delete;

  /// Nodes that are the caller's for good; none if all are given out. Thread-safe.
  std::span<Node> take_batch() noexcept;

 private:
  Node* nodes_;
  std::atomic<std::size_t> used_{0};
};

}  // namespace quarry::detail
