#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "core/builtin_allocator.hpp"
#include "platform/fence.hpp"
#include "strategies/pool/placement/free_set.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Where a `SlabPool` gets its memory, and what it notifies of each block.
class SlabSource {
 public:
  virtual ~SlabSource() = default;

  /// Null if there is no memory.
  [[nodiscard]] virtual void* allocate(std::size_t bytes) = 0;
  virtual void free(void* slab) noexcept = 0;

  /// Bytes to leave unused on either side of each block; a multiple of 256.
  [[nodiscard]] virtual std::size_t margin() const noexcept { return 0; }

  /// Whether it is pinned host memory, which other GPUs can reach without `enable_peer_access`.
  [[nodiscard]] virtual bool is_host_memory() const noexcept { return false; }

  virtual void on_allocate(void* /*slab*/, void* /*block*/, std::size_t /*bytes*/) noexcept {}
  virtual void on_free(void* /*block*/, CUstream /*stream*/) noexcept {}
};

/// A simple pool, for memory that cannot be virtual. It cuts blocks from slabs, and reuses one only
/// after the work on it has finished, so that the host may touch a block as soon as it has it.
class SlabPool final : public BuiltinAllocator {
 public:
  SlabPool(Device device, std::unique_ptr<SlabSource> source);
  ~SlabPool() override;

  /// Adds a slab of this size, before the first request.
  [[nodiscard]] bool reserve(std::size_t bytes);

 private:
  struct Slab {
    Slab(std::size_t size, NodeStore& store) noexcept : size(size), free(store), unfenced(store) {}

    std::size_t size;
    FreeSet free;
    FreeSet unfenced;  ///< Freed when no event could be had.
  };

  struct Pending {
    Range range;
    std::shared_ptr<const Fence> fence;
  };

  void* do_allocate(std::size_t bytes, StreamRef stream) override;
  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override;
  void do_trim() override;
  void do_enable_peer_access(Device peer) override;

  std::uintptr_t take(std::size_t size) noexcept;
  std::uintptr_t take_slowly(std::size_t size);
  void free_idle_slabs() noexcept;
  bool add_slab(std::size_t size);
  void reclaim_finished();
  void reclaim_all();
  std::map<std::uintptr_t, Slab>::value_type& slab_of(std::uintptr_t address) noexcept;

  std::unique_ptr<SlabSource> source_;
  Mutex mutex_;
  NodeStore store_;
  std::map<std::uintptr_t, Slab> slabs_;
  std::list<Pending> pending_;
  std::size_t live_blocks_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t peak_live_bytes_ = 0;
};

}  // namespace quarry::detail
