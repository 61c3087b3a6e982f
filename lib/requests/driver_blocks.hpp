#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <unordered_map>

#include "accounting/reserved_counter.hpp"
#include "platform/epoch.hpp"
#include "requests/flushes.hpp"
#include "support/biased_lock.hpp"

namespace quarry::detail {

/// Which idle memory to give back. A period lasts from one call with the first value to the next.
enum class Idle : bool { for_a_period, at_all };

/// The memory behind a program's own `cudaMalloc` calls, beside the strategy but under its limit.
///
/// Each block is a whole allocation of the driver's, and is kept whole after its free. So other
/// processes, other GPUs and network cards take it as they would without Quarry, and a request that
/// finds no idle block costs what it did. Idle blocks stay within the `idle_allowance`.
/// Thread-safe.
class DriverBlocks {
 public:
  DriverBlocks(const Epoch& epoch, ReservedCounter& reserved, Flushes& flushes) noexcept
      : epoch_(epoch), reserved_(reserved), flushes_(flushes) {}
  ~DriverBlocks();

  DriverBlocks(const DriverBlocks&) = delete;
  DriverBlocks& operator=(const DriverBlocks&) = delete;

  /// Null if there is no memory. It never waits for the device.
  [[nodiscard]] void* allocate(std::size_t bytes);

  /// Takes back a block that no work uses. It may wait for the device, as `cudaFree` does.
  /// False if it has no such block.
  bool deallocate(void* pointer) noexcept;

  /// Gives a block back to the driver, behind the work on a running `stream`.
  void release(void* pointer, CUstream stream) noexcept;

  /// Gives back every idle block, and returns whether there were any. It waits for the device.
  bool trim() noexcept { return release_idle(0); }

  /// Gives back idle blocks, and holds up no work or thread. The device's context must be current.
  void release_without_waiting(Idle which, CUstream empty_stream);

  enum class State : std::uint8_t { foreign, live, idle };

  /// Whether the block that has `address` is to be reused after its free. It must not be once the
  /// program has given it a property, or knows it by a name that no later block may have.
  enum class Reuse : bool { unchanged, never };

  /// It looks among the blocks of every allocator.
  [[nodiscard]] static State look_up(std::uintptr_t address, Reuse reuse) noexcept;

  /// What the blocks take of the device, and how much of that a `trim` would give back.
  [[nodiscard]] std::size_t held_bytes() const noexcept { return held_bytes_; }
  [[nodiscard]] std::size_t idle_bytes() const noexcept { return held_bytes_ - used_bytes_; }

  /// That, or the size of the idle blocks if it is more. The driver could fill the place of one
  /// that shares its page with a live block.
  [[nodiscard]] std::size_t withheld_bytes() const noexcept {
    return std::max(idle_bytes(), idle_block_bytes_.load());
  }

  /// The sizes that the live blocks were asked for.
  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_bytes_; }

 private:
  /// What the driver takes from the device: a large block's pages, or one that small blocks share.
  struct Pages {
    std::size_t bytes = 0;
    std::size_t blocks = 0;
    std::size_t live_blocks = 0;
  };

  struct Block;
  using Blocks = std::list<Block>;
  using BySize = std::multimap<std::size_t, Blocks::iterator>;

  /// It has all the host memory that its free will need.
  struct Block {
    DriverBlocks* owner = nullptr;
    std::uintptr_t start = 0;
    std::size_t size = 0;
    std::size_t asked_bytes = 0;  ///< 0 while it is idle.
    Pages* pages = nullptr;
    bool is_reusable = true;
    std::uint64_t freed_in_period = 0;
    BySize::node_type entry{};  ///< In `by_size_` while it is idle, at `place`.
    BySize::iterator place{};
  };

  /// Every allocator's blocks. Its lock guards all that they have.
  struct Index {
    BiasedLock lock;
    std::map<std::uintptr_t, Blocks::iterator> by_address;
  };

  static Index& index() noexcept;
  [[nodiscard]] std::optional<Blocks::iterator> find(const void* pointer) const noexcept;
  void* reuse(std::size_t bytes) noexcept;
  bool add(std::uintptr_t start, std::size_t bytes);
  void start_use(Block& block, std::size_t bytes) noexcept;
  void end_use(Block& block) noexcept;
  void forget(Blocks::iterator block) noexcept;
  template <class IsSurplus>
  CUdeviceptr take_oldest(const IsSurplus& is_surplus) noexcept;
  bool release_idle(std::size_t kept_bytes) noexcept;
  [[nodiscard]] std::size_t most_spare_bytes() const noexcept;
  [[nodiscard]] std::size_t device_share(std::size_t parts) const noexcept;

  const Epoch epoch_;
  ReservedCounter& reserved_;
  Flushes& flushes_;
  std::atomic<std::size_t> device_bytes_{0};     // Asked for with the first block.
  std::atomic<std::size_t> most_idle_bytes_{0};  // Likewise.
  Blocks live_;
  Blocks idle_;  // The one that was freed first is first.
  BySize by_size_;
  std::unordered_map<std::uintptr_t, Pages> pages_;
  std::size_t spare_bytes_ = 0;  // By which live blocks are larger than new ones would have been.
  std::size_t peak_used_bytes_ = 0;
  std::atomic<std::uint64_t> period_{0};
  // Written under the lock.
  std::atomic<std::size_t> held_bytes_{0};
  std::atomic<std::size_t> used_bytes_{0};  // Of the pages that have a live block.
  std::atomic<std::size_t> idle_block_bytes_{0};
  std::atomic<std::size_t> live_bytes_{0};
};

}  // namespace quarry::detail
