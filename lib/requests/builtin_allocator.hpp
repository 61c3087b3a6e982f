#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <quarry/allocator.hpp>
#include <quarry/detail/in_place.hpp>
#include <quarry/spec.hpp>

#include "accounting/reserved_counter.hpp"
#include "platform/epoch.hpp"
#include "platform/pages.hpp"
#include "requests/zones.hpp"

namespace quarry::detail {

struct AllocatorCore;

/// A block as the strategy handed it out.
struct StrategyBlock {
  void* pointer = nullptr;
  std::size_t bytes = 0;
};

/// The stream that allocated a block. It may have ended, or be another thread's.
struct AllocatingStream {
  StreamRef stream;
  std::uint64_t bare_key = 0;  ///< Unless it is a `Stream` or the legacy one.
};

/// The chunks that some bytes lie in, in order.
struct BlockChunks {
  std::vector<Pages::SizedChunk> chunks;
  std::size_t offset = 0;                      ///< Of the first byte, in the first chunk.
  std::vector<std::shared_ptr<void>> loans{};  ///< While these last, no sleep takes the chunks.
};

/// What a built-in strategy declares about itself and its memory.
struct StrategyTraits {
  /// It sets the device and the capture mode itself where it needs them, and its blocks survive a
  /// reset. It also keeps the rule of a `FrameworkStream`, which the core keeps for any other.
  bool guards_itself = false;
  /// Its memory is the host's.
  bool host_visible = false;
  /// Its cache survives a reset, and it can still trim afterwards.
  bool cache_survives_reset = false;
  /// It puts no work on a request's stream, except waits through `Fence::hold_back`.
  bool queues_only_waits = false;
  /// The most freed bytes that the core may keep for frameworks. Past that, a free waits. With 0,
  /// it holds back no other block for a later wait either.
  std::size_t most_kept_bytes = std::numeric_limits<std::size_t>::max();
  /// It overrides `allocate_for_texture`.
  bool aligns_for_textures = false;
  /// A program's own `cudaMalloc` calls get `DriverBlocks`, and not its memory.
  bool has_driver_blocks = false;
  /// The allocator that it passes its requests on to, if any. Its limit is then on live bytes.
  AllocatorCore* parent = nullptr;
};

/// The base of the built-in strategies: all that they may use of an allocator's core, and all that
/// the core may ask of them beyond `Allocator`'s `do_` methods.
class BuiltinAllocator : public Allocator {
 public:
  /// Like `do_allocate`, but aligned to `texture_alignment`.
  virtual void* allocate_for_texture(std::size_t /*bytes*/, StreamRef /*stream*/) {
    return nullptr;
  }

  /// Like `do_allocate`, for a shareable block. Only a budget is asked: the core serves any other.
  virtual void* allocate_shareable(std::size_t /*bytes*/, StreamRef /*stream*/) { return nullptr; }

  [[nodiscard]] virtual InPlace when_to_resize(StrategyBlock /*block*/) { return InPlace::never; }

  /// Makes a block larger or smaller without room for a second one, and returns its address from
  /// now on. Null, with nothing changed, if there is no memory.
  virtual void* resize(StrategyBlock /*block*/, std::size_t /*bytes*/, const Stream& /*stream*/) {
    return nullptr;
  }

  /// The chunks under all or part of a live block. None if another process cannot map them.
  [[nodiscard]] virtual BlockChunks chunks_under(StrategyBlock /*bytes*/) { return {}; }

  /// Like `do_trim`, but may keep up to `kept_bytes` of unused memory.
  virtual void trim_to(std::size_t /*kept_bytes*/) { do_trim(); }

  struct Trimmed {
    std::size_t released_bytes = 0;
    bool has_busy = false;  ///< Whether work may still use some that is free.
  };

  /// Gives back up to `most_bytes` of what `idle_bytes` counts beyond `kept_bytes`, but none that
  /// work may still use. A later call need not wait for the streams' later work to get at the rest.
  virtual Trimmed trim_without_waiting(std::size_t /*most_bytes*/, std::size_t /*kept_bytes*/) {
    return {};
  }

  /// What a trim would give back of the memory that no framework has freed.
  [[nodiscard]] virtual std::size_t idle_bytes() { return 0; }

  /// What it holds for blocks that are no framework's and in no region, live or not.
  [[nodiscard]] virtual std::size_t general_bytes() { return 0; }

  /// Frees a block of `cudaMallocAsync` whose own work has finished, if it had any. Its stream may
  /// still be at work on an earlier block in its place. False if the strategy cannot tell.
  virtual bool deallocate_unused(StrategyBlock /*block*/,
                                 const AllocatingStream& /*origin*/) noexcept {
    return false;
  }

  /// Whether `address` lies in virtual memory of its own.
  [[nodiscard]] virtual bool has_chunk_at(std::uintptr_t /*address*/) { return false; }

  /// Whether part of a live block has no memory behind it. It waits for a queued wake's copies.
  [[nodiscard]] virtual bool is_asleep(StrategyBlock /*block*/) { return false; }

  [[nodiscard]] virtual unsigned region_of(std::uintptr_t /*live_block*/) { return no_region; }

  /// False if it has just refused a request that a trim would not make room for under its limit.
  [[nodiscard]] virtual bool gains_from_a_trim(std::size_t /*bytes*/) { return true; }

  /// Frees a block that a reset has left allocated. By default the block has gone with the reset,
  /// or goes when the strategy is destroyed.
  virtual void free_after_reset(StrategyBlock /*block*/) noexcept {}

  /// Lowers the peaks that `do_complete_stats` fills in.
  virtual void reset_own_peaks() {}

  /// Sets the other counters that it fills in to zero.
  virtual void clear_own_counters() noexcept {}

  /// A sentence for the message of a refusal, on why reserved memory that is free did not help.
  virtual std::string describe_unusable_memory(std::size_t /*requested*/) { return ""; }

 protected:
  BuiltinAllocator(Device device, Accounting accounting, const StrategyTraits& traits = {});

  /// The epoch that the allocator was made in.
  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }

  /// For a strategy with `Accounting::manual`.
  [[nodiscard]] ReservedCounter& reserved_counter() const noexcept { return reserved_; }
  [[nodiscard]] std::size_t reserved_bytes() const noexcept { return reserved_.bytes(); }

 private:
  const Epoch epoch_;
  ReservedCounter& reserved_;
};

/// Gives the strategy the blocks that its core still has, and deletes it, outside any host
/// function.
void destroy_builtin(BuiltinAllocator* allocator) noexcept;

/// The way to make a built-in strategy.
template <class Builtin, class... Arguments>
[[nodiscard]] std::shared_ptr<Builtin> make_builtin(Arguments&&... arguments) {
  return {new Builtin(std::forward<Arguments>(arguments)...), destroy_builtin};
}

}  // namespace quarry::detail
