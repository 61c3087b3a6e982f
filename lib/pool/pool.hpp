#pragma once

#include <atomic>
#include <unordered_map>

#include "pool/residence.hpp"
#include "pool/resizer.hpp"
#include "requests/builtin_allocator.hpp"

namespace quarry::detail {

/// Quarry's own pool: its fast path, and the parts of its slow path. docs/pool.md explains the
/// design.
class Pool final : public BuiltinAllocator {
 public:
  /// With `lasting_streams`, every bare stream outlives the pool. Up to `spill` bytes of blocks
  /// may lie on the host.
  Pool(Device device, std::optional<std::size_t> limit, bool lasting_streams, std::size_t spill);
  ~Pool() override;

  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// Adds `bytes` of idle memory, before the first request. False if there is no memory. Tensors
  /// need chunks of another kind, so the first one has what is still idle exchanged for those.
  [[nodiscard]] bool reserve(std::size_t bytes);

  [[nodiscard]] Residence& residence() noexcept { return residence_; }

  /// All the work that the slow path has done, for tests to hold against the bounds.
  struct Work {
    std::uint64_t slow_requests;
    std::uint64_t fences;
    std::uint64_t ranges_moved;
    std::uint64_t stream_waits;
    std::uint64_t aliases;  ///< How many there are now.
  };
  [[nodiscard]] Work work() {
    const PoolLock lock(mutexes_);
    return {slow_requests_, handover_.fences, handover_.ranges_moved, handover_.stream_waits,
            aliases_.size()};
  }

 private:
  /// How often a request or a trim waits for the device and tries again. Other threads may take the
  /// memory that it has waited for.
  static constexpr std::size_t most_waits = 8;

  void* do_allocate(std::size_t bytes, StreamRef stream) override;
  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override;
  void* allocate_for_texture(std::size_t bytes, StreamRef stream) override;
  void free_after_reset(StrategyBlock block) noexcept override;
  InPlace when_to_resize(StrategyBlock block) override;
  void* resize(StrategyBlock block, std::size_t bytes, const Stream& stream) override;
  BlockChunks chunks_under(StrategyBlock bytes) override;
  void do_trim() override { trim_to(0); }
  void trim_to(std::size_t kept_bytes) override;
  Trimmed trim_without_waiting(std::size_t most_bytes, std::size_t kept_bytes) override;
  std::size_t idle_bytes() override;
  std::size_t general_bytes() override;
  bool deallocate_unused(StrategyBlock freed, const AllocatingStream& origin) noexcept override;
  bool has_chunk_at(std::uintptr_t address) override;
  bool is_asleep(StrategyBlock block) override;
  unsigned region_of(std::uintptr_t live_block) override;
  bool gains_from_a_trim(std::size_t bytes) override;
  void clear_own_counters() noexcept override { table_.moved_bytes = 0; }
  void do_enable_peer_access(Device peer) override;
  void do_complete_stats(Stats& stats) const override { stats.moved_bytes = table_.moved_bytes; }
  std::string describe_unusable_memory(std::size_t requested) override;

  [[nodiscard]] static StreamState* state_of(StreamRef stream) noexcept;
  [[nodiscard]] bool is_promised_to_last(StreamRef stream) const noexcept;
  [[nodiscard]] std::uint64_t known_key_of(StreamRef stream) const noexcept;
  [[nodiscard]] std::uint64_t key_of(StreamRef stream) const;
  template <class Guard, class Use>
  bool use_cache(std::uint64_t key, const Use& use) noexcept;
  template <class Guard, auto Take>
  std::uintptr_t take_quickly(std::uint64_t key, std::size_t size) noexcept;
  [[gnu::noinline]] void* allocate_with_lock(std::size_t size, StreamRef stream);
  [[gnu::noinline]] void deallocate_with_lock(Range block, StreamRef stream) noexcept;
  [[gnu::noinline]] void* allocate_slowly(std::size_t size, StreamRef stream);
  [[gnu::noinline]] void deallocate_slowly(Range block, StreamRef stream) noexcept;
  void free_without_stream(Range block) noexcept;
  template <class Take>
  void* serve(StreamRef stream, std::size_t size, std::uintptr_t live_block, const Take& take);
  Request begin_request(StreamRef stream, std::size_t size, std::uintptr_t live_block = 0);
  Arena* arena_under(std::uintptr_t live_block) noexcept;
  bool reserve_for(const Stream& stream, std::size_t bytes);
  void give_back(std::size_t kept_bytes, Growth::From which);
  std::size_t release_idle(Growth::Unwanted unwanted);
  std::uintptr_t take_separately(Request& request);
  bool release_segment(Request& request, Range block);
  bool note_spilled_free(Range block) noexcept;
  void* resize_by_spilling(Range old, std::size_t size, const Stream& stream);
  void reserve_nodes(Request& request);
  [[nodiscard]] bool invariants_hold(Heap& heap, Arena& arena);

  const std::uint64_t legacy_key_;
  const bool lasting_streams_;
  NodeStore store_;
  PageTable table_;
  AddressMap& addresses_ = table_.addresses();
  Demand demand_;
  Arenas arenas_{addresses_, store_};
  StreamCaches caches_{epoch(), addresses_, store_, demand_};
  Handover handover_{epoch(), arenas_, caches_, addresses_, store_, reserved_counter()};
  Growth growth_{epoch(), device(), table_, handover_, arenas_, reserved_counter()};
  Aliases aliases_{epoch(), table_};
  const Search::Parts parts_{epoch(), reserved_counter(), table_,  demand_,
                             caches_, handover_,          growth_, aliases_};
  Search search_{parts_};
  Resizer resizer_{parts_, search_};
  std::unordered_map<std::uint64_t, Stream> lasting_;  // Over the bare streams, by key.
  std::atomic<std::size_t> initial_bytes_{0};          // Of `reserve`, until the first tensor.
  std::uint64_t slow_requests_ = 0;
  std::uint64_t next_check_ = 0;  // The slow request at which a debug build checks again.
  std::size_t spilled_blocks_ = 0;
  std::size_t freed_spilled_bytes_ = 0;  // Since spilled memory was last given back.
  bool has_spilled_ = false;
  PoolMutexes mutexes_;
  Residence residence_{parts_, arenas_, mutexes_};
};

}  // namespace quarry::detail
