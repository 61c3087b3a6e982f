#include "pool/placement/node_store.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "support/arithmetic.hpp"

namespace quarry::detail {

void NodeStore::Unmap::operator()(Node* nodes) const noexcept {
  munmap(nodes, count * sizeof(Node));
}

void NodeStore::reserve(std::size_t count) {
  if (available_.load(std::memory_order_relaxed) >= count) return;
  const std::scoped_lock lock(mutex_);
  add_slab(std::max(count, capacity_));
}

void NodeStore::add_slab(std::size_t count) {
  const std::size_t bytes = count * sizeof(Node);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  slabs_.push_back({static_cast<Node*>(memory), Unmap{count}});
  // A pool with very many holes would spend its time on TLB misses.
  if (bytes > 4 * mib) madvise(memory, bytes, MADV_HUGEPAGE);
  capacity_ += count;
  available_ += count;
}

Node* NodeStore::take_batch() noexcept {
  const std::scoped_lock lock(mutex_);
  if (available_ < batch) add_slab(std::max(batch, capacity_));
  available_ -= batch;
  Node* list = nullptr;
  for (std::size_t count = 0; count < batch; ++count) {
    Node* node = returned_;
    if (node != nullptr) {
      returned_ = node->next_in_bin;
    } else {
      if (used_ == slabs_[slab_].get_deleter().count) ++slab_, used_ = 0;
      node = slabs_[slab_].get() + used_++;
    }
    node->next_in_bin = std::exchange(list, node);
  }
  return list;
}

void NodeStore::give_back(Node* list) noexcept {
  if (list == nullptr) return;
  const std::scoped_lock lock(mutex_);
  std::size_t count = 0;
  for (; list != nullptr; ++count) {
    Node* node = std::exchange(list, list->next_in_bin);
    node->next_in_bin = std::exchange(returned_, node);
  }
  available_ += count;
}

}  // namespace quarry::detail
