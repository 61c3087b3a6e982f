#include "pool/placement/node_store.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>

#include "support/arithmetic.hpp"

namespace quarry::detail {

namespace {

constexpr std::size_t page_bytes = 64 * kib;
constexpr std::size_t nodes_in_page = (page_bytes / sizeof(Node)) - 1;

}  // namespace

/// It starts at a multiple of its size, so a node's address leads to it.
struct NodeStore::Page {
  Page* next = nullptr;
  Node* returned = nullptr;
  std::size_t touched = 0;  ///< How many of its nodes were ever used,
  std::size_t in_use = 0;   ///< and how many are.
  std::array<Node, nodes_in_page> nodes;
};

void NodeStore::Unmap::operator()(void* slab) const noexcept { munmap(slab, bytes); }

void NodeStore::reserve(std::size_t count) {
  if (available_.load(std::memory_order_relaxed) >= count) return;
  const std::scoped_lock lock(mutex_);
  add_slab(count);
}

void NodeStore::add_slab(std::size_t count) {
  static_assert(sizeof(Page) == page_bytes);
  const std::size_t pages = std::max(1 + (count / nodes_in_page), pages_);
  const std::size_t bytes = (pages + 1) * page_bytes;
  blank_.reserve(pages_ + pages);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  slabs_.push_back({memory, Unmap{bytes}});
  // A pool with very many holes would spend its time on TLB misses.
  if (bytes > 4 * mib) madvise(memory, bytes, MADV_HUGEPAGE);
  auto* first =
      reinterpret_cast<Page*>(round_up(reinterpret_cast<std::uintptr_t>(memory), page_bytes));
  for (std::size_t left = pages; left != 0; --left) blank_.push_back(first + left - 1);
  pages_ += pages;
  available_ += pages * nodes_in_page;
}

NodeStore::Page& NodeStore::page_with_a_free_node() noexcept {
  if (open_ == nullptr) open_ = std::exchange(unused_, nullptr);
  if (open_ == nullptr) {
    if (blank_.empty()) add_slab(batch);
    open_ = new (blank_.back()) Page;
    blank_.pop_back();
  }
  return *open_;
}

Node* NodeStore::take_batch() noexcept {
  const std::scoped_lock lock(mutex_);
  Node* list = nullptr;
  for (std::size_t count = 0; count < batch; ++count) {
    Page& page = page_with_a_free_node();
    Node* node = page.returned != nullptr ? std::exchange(page.returned, page.returned->next_in_bin)
                                          : &page.nodes[page.touched++];
    if (++page.in_use == nodes_in_page) open_ = page.next;
    node->next_in_bin = std::exchange(list, node);
  }
  available_ -= batch;
  return list;
}

void NodeStore::give_back(Node* list) noexcept {
  if (list == nullptr) return;
  const std::scoped_lock lock(mutex_);
  std::size_t count = 0;
  for (; list != nullptr; ++count) {
    Node* node = std::exchange(list, list->next_in_bin);
    auto* page =
        reinterpret_cast<Page*>(reinterpret_cast<std::uintptr_t>(node) & ~(page_bytes - 1));
    node->next_in_bin = std::exchange(page->returned, node);
    if (page->in_use-- == nodes_in_page) page->next = std::exchange(open_, page);
  }
  available_ += count;
}

void NodeStore::trim() noexcept {
  std::unique_lock lock(mutex_);
  for (Page** link = &open_; *link != nullptr;) {
    if ((*link)->in_use != 0) {
      link = &(*link)->next;
      continue;
    }
    Page* page = std::exchange(*link, (*link)->next);
    page->next = std::exchange(unused_, page);
  }
  while (unused_ != nullptr) {
    Page* page = std::exchange(unused_, unused_->next);
    lock.unlock();
    madvise(page, page_bytes, MADV_DONTNEED);
    lock.lock();
    blank_.push_back(page);
  }
}

}  // namespace quarry::detail
