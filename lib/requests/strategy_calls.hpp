#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <string>

#include <quarry/detail/alignment.hpp>

#include "requests/builtin_allocator.hpp"
#include "requests/driver_blocks.hpp"
#include "requests/flushes.hpp"
#include "requests/kept_blocks.hpp"
#include "requests/shareable_chunks.hpp"
#include "support/log.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Calls a strategy's `do_` methods as they expect to be called: with its device current, safe from
/// graph captures, and within its limit.
class StrategyCalls {
 public:
  StrategyCalls(Allocator& strategy, Device device, ReservedCounter& reserved, bool counts_blocks);

  /// Call it before the first request.
  void set_builtin(BuiltinAllocator& builtin, const StrategyTraits& traits) noexcept {
    builtin_ = &builtin;
    traits_ = traits;
  }

  /// Null if there is no memory. If that is because an allocator under the strategy has none, its
  /// message goes into `cause`.
  void* allocate(std::size_t bytes, StreamRef stream, std::string* cause = nullptr) {
    if (!traits_.guards_itself) [[unlikely]] {
      return allocate_guarded(bytes, stream, cause);
    }
    return strategy_.do_allocate(bytes, stream);
  }

  /// The same, aligned to `texture_alignment`. Also null if the strategy `needs_padding`.
  void* allocate_for_texture(std::size_t bytes, StreamRef stream, std::string* cause = nullptr) {
    return traits_.aligns_for_textures ? builtin_->allocate_for_texture(bytes, stream)
                                       : allocate_if_aligned(bytes, stream, cause);
  }

  /// Whether the strategy has been seen to return a block that is not aligned for a texture.
  [[nodiscard]] bool needs_padding() const noexcept { return needs_padding_; }

  void deallocate(StrategyBlock block, StreamRef stream) noexcept {
    if (!traits_.guards_itself) [[unlikely]] {
      return deallocate_guarded(block, stream);
    }
    strategy_.do_deallocate(block.pointer, block.bytes, stream);
  }

  /// Frees a block although its streams have gone with a reset.
  void deallocate_after_reset(StrategyBlock block) noexcept;

  /// Gives the strategy the blocks that are kept for frameworks, after a wait for the device.
  /// Returns whether there were any.
  bool release_kept_blocks() noexcept;

  /// Frees a block that no work uses any more, or that a reset has left. Only this and
  /// `deallocate_after_reset` take a block of `shareable_chunks` or `driver_blocks`.
  void deallocate_idle(StrategyBlock block) noexcept;

  /// Frees `blocks` after `wait`, which waits for the device. Returns whether there were any.
  template <class Blocks, class Wait>
  bool deallocate_behind_device(const Blocks& blocks, const Wait& wait) noexcept {
    if (blocks.empty()) return false;
    if (epoch_.alive()) attempt("wait for blocks' users", wait);
    for (const StrategyBlock block : blocks) deallocate_idle(block);
    return true;
  }

  /// The cached memory that would be free without Quarry, and that a trim would give back.
  [[nodiscard]] std::size_t idle_bytes() const {
    return driver_blocks_.idle_bytes() + (builtin_ != nullptr ? builtin_->idle_bytes() : 0);
  }

  [[nodiscard]] bool can_trim() const noexcept;
  void trim(std::size_t kept_bytes);
  void enable_peer_access(Device peer);

  /// A stream of the allocator's own, with no kernels. It serves requests whose real stream is
  /// being captured, and those for every stream. A budget has its parent's.
  [[nodiscard]] const Stream& side_stream() {
    return has_side_stream_.load(std::memory_order_acquire) ? *side_stream_ : make_side_stream();
  }

  /// The side stream if it has been made, or else the legacy one.
  [[nodiscard]] StreamRef side_stream_or_legacy() const noexcept {
    return has_side_stream_ ? StreamRef(*side_stream_) : StreamRef(CU_STREAM_LEGACY);
  }

  /// Waits until the blocks that were allocated on the side stream are ready on every stream.
  void wait_for_side_stream();

  [[nodiscard]] Allocator& allocator() const noexcept { return strategy_; }
  /// Null for a user's strategy, and for those that need nothing of `BuiltinAllocator`.
  [[nodiscard]] BuiltinAllocator* builtin() const noexcept { return builtin_; }
  [[nodiscard]] ShareableChunks& shareable_chunks() noexcept { return shareable_chunks_; }
  [[nodiscard]] DriverBlocks& driver_blocks() noexcept { return driver_blocks_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }
  [[nodiscard]] const StrategyTraits& traits() const noexcept { return traits_; }
  [[nodiscard]] bool is_budget() const noexcept { return traits_.parent != nullptr; }

  /// The device whose memory the strategy uses up.
  [[nodiscard]] Device memory_device() const noexcept {
    return traits_.host_visible ? Device::host() : device_;
  }

  Flushes flushes;

 private:
  void* allocate_guarded(std::size_t bytes, StreamRef stream, std::string* cause);
  void* allocate_if_aligned(std::size_t bytes, StreamRef stream, std::string* cause);
  void deallocate_guarded(StrategyBlock block, StreamRef stream) noexcept;
  void* allocate_for_framework(std::size_t bytes, std::uint64_t stream_key, std::string* cause);
  void deallocate_for_framework(StrategyBlock block, std::uint64_t stream_key) noexcept;
  bool deallocate_separate(void* pointer) noexcept {
    return shareable_chunks_.release(pointer) || driver_blocks_.deallocate(pointer);
  }
  const Stream& make_side_stream();

  Allocator& strategy_;
  BuiltinAllocator* builtin_ = nullptr;
  const Device device_;
  const bool counts_blocks_;
  StrategyTraits traits_;
  std::atomic<bool> needs_padding_{false};
  std::atomic<bool> has_side_stream_{false};
  const Epoch epoch_;
  ReservedCounter& reserved_;

  KeptBlocks kept_blocks_;
  ShareableChunks shareable_chunks_{device_, epoch_, reserved_};
  DriverBlocks driver_blocks_{epoch_, reserved_, flushes};
  Mutex side_stream_mutex_;
  std::optional<Stream> side_stream_;
  std::atomic<std::uint64_t> waits_at_side_stream_sync_{0};
};

}  // namespace quarry::detail
