#include "strategies/pool/node_store.hpp"

#include <sys/mman.h>

#include <new>

namespace quarry::detail {
namespace {

constexpr std::size_t store_bytes = NodeStore::capacity * sizeof(Node);
constexpr std::size_t batch = 16;

Node* map_nodes() {
  void* memory = mmap(nullptr, store_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  // A pool with very many holes spends its time on TLB misses. Others never get this far.
  constexpr std::size_t small_pages = std::size_t{512} << 10U;
  madvise(static_cast<std::byte*>(memory) + small_pages, store_bytes - small_pages, MADV_HUGEPAGE);
  return static_cast<Node*>(memory);
}

}  // namespace

NodeStore::NodeStore() : nodes_(map_nodes()) {}

NodeStore::~NodeStore() { munmap(nodes_, store_bytes); }

std::span<Node> NodeStore::take_batch() noexcept {
  const std::size_t first = used_.fetch_add(batch, std::memory_order_relaxed);
  if (first >= capacity) return {};
  return {nodes_ + first, batch};
}

}  // namespace quarry::detail
