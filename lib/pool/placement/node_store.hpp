#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "support/mutex.hpp"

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
  // If one of these is set, it is for the later ones in its bin too.
  bool is_passed_over;  ///< By `FreeSet::ranges_that`.
  bool is_sorted;       ///< By `FreeSet::move_beside`.
};

/// Supplies nodes without calling `malloc`, since a free needs one and must not fail. Thread-safe.
class NodeStore {
 public:
  static constexpr std::size_t batch = 16;

  /// Sees to it that `count` more nodes can be taken, or throws `std::bad_alloc`. They cost only
  /// addresses until they are used.
  void reserve(std::size_t count);

  /// A list of `batch` nodes, through `next_in_bin`.
  [[nodiscard]] Node* take_batch() noexcept;

  /// Takes back such a list, of any length.
  void give_back(Node* list) noexcept;

  /// Gives the system back the memory of the nodes that are not in use.
  void trim() noexcept;

 private:
  struct Page;
  struct Unmap {
    void operator()(void* slab) const noexcept;
    std::size_t bytes;
  };

  void add_slab(std::size_t count);
  Page& page_with_a_free_node() noexcept;

  Mutex mutex_;
  std::vector<std::unique_ptr<void, Unmap>> slabs_;
  Page* open_ = nullptr;      // A list of the pages that have a free node.
  Page* unused_ = nullptr;    // Another, of those that `trim` is about to give back.
  std::vector<Page*> blank_;  // Those that take no memory. It has room for all pages.
  std::size_t pages_ = 0;
  std::atomic<std::size_t> available_{0};
};

}  // namespace quarry::detail
