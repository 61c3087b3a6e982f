#pragma once

#include <mutex>

#include "pool/aliases.hpp"
#include "pool/chunk_mover.hpp"
#include "pool/growth.hpp"
#include "pool/handover.hpp"
#include "requests/builtin_allocator.hpp"
#include "support/fair_mutex.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// Quarry's own pool: the fast path, and the order in which the slow path looks for memory.
/// docs/pool.md explains the design.
class Pool final : public BuiltinAllocator {
 public:
  /// With `lasting_streams`, every bare stream outlives the pool.
  Pool(Device device, std::optional<std::size_t> limit, bool lasting_streams);
  ~Pool() override;

  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  /// Adds `bytes` to the shared heap, before the first request. False if there is no memory.
  [[nodiscard]] bool reserve(std::size_t bytes);

  /// All the work that the slow path has done, for tests to hold against the bounds.
  struct Work {
    std::uint64_t slow_requests;
    std::uint64_t fences;
    std::uint64_t ranges_moved;
    std::uint64_t chunks_created;
    std::uint64_t chunks_moved;
    std::uint64_t stream_waits;
  };
  [[nodiscard]] Work work() {
    const std::scoped_lock lock(mutex_);
    return {slow_requests_,         handover_.fences,     handover_.ranges_moved,
            growth_.chunks_created, mapper_.chunks_moved, handover_.stream_waits};
  }

 private:
  void* do_allocate(std::size_t bytes, StreamRef stream) override;
  void do_deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept override;
  void* allocate_for_texture(std::size_t bytes, StreamRef stream) override;
  bool can_grow(StrategyBlock block) override;
  void* grow(StrategyBlock block, std::size_t bytes, const Stream& stream) override;
  BlockChunks chunks_under(StrategyBlock bytes) override;
  void do_trim() override { trim_to(0); }
  void trim_to(std::size_t kept_bytes) override;
  void clear_own_counters() noexcept override { mapper_.moved_bytes = 0; }
  void do_enable_peer_access(Device peer) override;
  void do_complete_stats(Stats& stats) const override { stats.moved_bytes = mapper_.moved_bytes; }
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
  Request begin_request(StreamRef stream, std::size_t size);
  [[gnu::noinline]] void* allocate_slowly(std::size_t size, StreamRef stream);
  [[gnu::noinline]] void deallocate_slowly(Range block, StreamRef stream) noexcept;

  void reserve_nodes(Request& request);
  void update_sharing();
  [[nodiscard]] static Handover::Waiting waiting_in_a_shortage(const Request& request) noexcept;
  [[nodiscard]] bool invariants_hold(std::initializer_list<Heap*> heaps);

  // The steps of the slow path. Each returns the block's start, or 0.
  std::uintptr_t take_slowly(Request& request);
  std::uintptr_t take_without_mapping(Request& request);
  std::uintptr_t take_with_mapping(Request& request);
  std::uintptr_t take_in_order_of_cost(Request& request);
  std::uintptr_t take_from_all_streams(Request& request, Handover::Waiting waiting);
  std::uintptr_t take_joined(Request& request);
  std::uintptr_t take_rearranged(Request& request, bool may_grow);
  std::uintptr_t take_from_any_class(Request& request);
  std::uintptr_t take_grown(Request& request, const AddressMap::Site& site);

  // The steps by which a live block grows, in block_growth.cpp.
  std::uintptr_t extend(Request& request, Range block, bool may_grow);
  bool extend_at_home(Request& request, Range block, bool may_grow);

  const std::uint64_t legacy_key_;
  const bool lasting_streams_;
  Mapper mapper_;
  NodeStore store_;
  AddressMap addresses_;
  WasteRules rules_;
  StreamCaches caches_{addresses_, store_, rules_};
  Handover handover_{epoch(), caches_, addresses_, store_, rules_};
  Growth growth_{device(), addresses_, mapper_, reserved_counter(), handover_.shared()};
  Aliases aliases_{epoch(), addresses_, mapper_, rules_};
  ChunkMover mover_{epoch(), addresses_, mapper_, aliases_, rules_};
  std::unordered_map<std::uint64_t, Stream> lasting_;  // Over the bare streams, by key.
  std::size_t reserved_at_gaps_ = 0;  // When streams began to take each other's gaps.
  std::uint64_t slow_requests_ = 0;
  std::uint64_t next_check_ = 0;  // The slow request at which a debug build checks again.
  // Taken before `mutex_`, and held while the device maps or unmaps. Neither is held while the host
  // waits for the device.
  ForkSafe<FairMutex> mapping_mutex_;
  Mutex mutex_;
};

}  // namespace quarry::detail
