#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>

#include "platform/waiting.hpp"
#include "pool/placement/free_set.hpp"
#include "requests/builtin_allocator.hpp"
#include "strategies/device_frees.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// A slab as its source made it.
struct SlabMemory {
  void* start = nullptr;
  void* handle = nullptr;  ///< For the source's own use.
};

/// Where a `SlabPool` gets its memory, and what it notifies of each block.
class SlabSource {
 public:
  virtual ~SlabSource() = default;

  /// The start is null if there is no memory.
  [[nodiscard]] virtual SlabMemory allocate(std::size_t bytes) = 0;

  /// It waits for all the device's work, and several threads may call it at once.
  virtual void free(SlabMemory slab) noexcept = 0;

  /// The size up to which the pool always grows rather than wait for a freed block. A source that
  /// refuses in good time, as a GPU does, needs none.
  [[nodiscard]] virtual std::size_t most_bytes_without_waiting() const noexcept {
    return std::numeric_limits<std::size_t>::max();
  }

  /// Bytes to leave unused on either side of each block; a multiple of 256.
  [[nodiscard]] virtual std::size_t margin() const noexcept { return 0; }

  /// Whether it is pinned host memory, which other GPUs can reach without `enable_peer_access`.
  [[nodiscard]] virtual bool is_host_memory() const noexcept { return false; }

  /// Whether `on_free` waits for the block's stream.
  [[nodiscard]] virtual bool frees_wait() const noexcept { return false; }

  virtual void on_allocate(SlabMemory /*slab*/, void* /*block*/, std::size_t /*bytes*/) noexcept {}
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

    [[nodiscard]] bool is_idle() const noexcept { return free.bytes() == size; }

    SlabMemory memory;
    std::size_t size;
    FreeSet free;
    FreeSet unfenced;  ///< Freed when no event, or no host memory, could be had.
  };

  using Slabs = std::map<std::uintptr_t, Slab>;
  using Lock = std::unique_lock<Mutex>;

  void* do_allocate(std::size_t bytes, StreamRef stream) override;
  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override;
  void do_trim() override;
  void do_enable_peer_access(Device peer) override;

  std::uintptr_t take(std::size_t size) noexcept;
  std::uintptr_t take_slowly(Lock& lock, std::size_t size);
  [[nodiscard]] bool is_too_large_to_grow(std::size_t size) const noexcept;
  [[nodiscard]] std::size_t next_slab_size(std::size_t size) const noexcept;
  bool add_slab(std::size_t size);
  void reclaim_finished();
  Slab& slab_of(std::uintptr_t address) noexcept;

  // These wait for the device, and unlock the mutex meanwhile.
  void reclaim_after(const PendingWork& work, Lock& lock);
  void reclaim_all(Lock& lock);
  void free_idle_slabs(Lock& lock) noexcept;

  std::unique_ptr<SlabSource> source_;
  Mutex mutex_;
  DeviceFrees device_frees_;
  NodeStore store_;
  Slabs slabs_;
  Waiting<Range> freed_;
  std::uint64_t unfenced_frees_ = 0;  // How many there have ever been.
  std::size_t live_blocks_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t peak_live_bytes_ = 0;
};

}  // namespace quarry::detail
