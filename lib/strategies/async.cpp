#include <algorithm>
#include <atomic>
#include <cassert>
#include <limits>
#include <unordered_map>

#include "platform/capture.hpp"
#include "platform/stream_state.hpp"
#include "requests/builtin_allocator.hpp"
#include "strategies/builtin.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

struct DestroyPool {
  // A reset does not destroy a pool.
  void operator()(CUmemoryPool pool) const noexcept {
    if (forked) return;
    const RelaxedCapture relaxed(epoch);
    check_quietly(driver.cuMemPoolDestroy(pool), "destroy a memory pool");
  }

  Epoch epoch;
};

/// A reset destroys the streams, but does not free the pool's blocks.
void free_without_stream(Device device, void* pointer) noexcept {
  attempt("free a block from before a reset", [&] {
    const DeviceGuard guard(device);
    check_quietly(driver.cuMemFree(address_of(pointer)), "free device memory");
  });
}

/// A stream that has freed memory since the last trim.
struct FreeingStream {
  /// Null while a capture is in the way.
  [[nodiscard]] std::shared_ptr<const Fence> fence() const {
    return state != nullptr ? state->fence() : last_free;
  }

  std::shared_ptr<StreamState> state;
  std::shared_ptr<Fence> last_free;  ///< For a bare stream, which may be gone by the next trim.
};

constexpr std::size_t least_streams_to_sweep = 4;

/// cudaMallocAsync, on a pool of its own so that the device's default pool stays as it is.
class Async final : public BuiltinAllocator {
 public:
  Async(Device device, std::size_t keep_bytes)
      : BuiltinAllocator(device, Accounting::per_block, {.cache_survives_reset = true}),
        stream_(Stream::create(device)),
        pool_(nullptr, {epoch()}) {
    const ContextGuard guard(epoch());
    const RelaxedCapture relaxed(epoch());
    CUmemPoolProps properties{};
    properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.ordinal()};
    CUmemoryPool pool = nullptr;
    check(driver.cuMemPoolCreate(&pool, &properties), "creating a memory pool");
    pool_.reset(pool);
    // Left at 0, the threshold empties the pool at every synchronisation.
    cuuint64_t threshold = keep_bytes;
    check(driver.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold),
          "configuring a memory pool");
  }

  // CUDA says that a pool may be destroyed with frees pending, but driver 580 can then crash.
  ~Async() override {
    if (epoch().alive()) attempt("wait for a pool's last users", [&] { wait_for_frees(); });
  }

  Async(const Async&) = delete;
  Async& operator=(const Async&) = delete;

  [[nodiscard]] bool reserve(std::size_t bytes) {
    const RelaxedCapture relaxed(epoch());
    void* pointer = do_allocate(bytes, stream_);
    if (pointer == nullptr) return false;
    do_deallocate(pointer, bytes, stream_);
    is_reserving_ = true;
    return true;
  }

 private:
  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    // Other streams get the initial memory only after its free on `stream_`, which has no other
    // work. `reserve` cannot wait for that: a default allocator is made under `lock_for_creation`.
    if (is_reserving_) [[unlikely]] {
      wait_for_stream(epoch(), stream_);
      is_reserving_ = false;
    }
    CUdeviceptr pointer = 0;
    const CUresult status = driver.cuMemAllocFromPoolAsync(&pointer, bytes, pool_.get(), stream);
    if (had_memory(status, "cudaMallocAsync")) return reinterpret_cast<void*>(pointer);
    // The pool keeps what it took for the request, which can be all that the device had left.
    driver.cuMemPoolTrimTo(pool_.get(), 0);
    return nullptr;
  }

  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef stream) noexcept override {
    if (driver.cuMemFreeAsync(address_of(pointer), stream) == CUDA_SUCCESS) {
      if (!attempt("mark a free", [&] { note_free(stream); })) has_unmarked_free_ = true;
      return;
    }
    attempt("wait for the device", [&] { wait_for_device(epoch()); });
    free_without_stream(device(), pointer);
  }

  void free_after_reset(StrategyBlock block) noexcept override {
    free_without_stream(device(), block.pointer);
  }

  void note_free(StreamRef stream) {
    StreamState* state = StreamAccess::state(stream);
    // Using the legacy stream later could ruin a capture that has begun by then.
    if (stream.get() == CU_STREAM_LEGACY) state = nullptr;
    const std::uint64_t key = state != nullptr ? state->key() : bare_stream_key(epoch(), stream);
    Fences passed;
    std::unique_lock lock(mutex_);
    if (freeing_streams_.size() >= 2 * streams_after_sweep_) passed = forget_idle_streams();
    FreeingStream& freeing = freeing_streams_[key];
    if (state == nullptr) {
      if (freeing.last_free == nullptr) freeing.last_free = std::make_shared<Fence>(epoch());
      freeing.last_free->record(stream);
    } else if (freeing.state == nullptr) {
      freeing.state = state->shared_from_this();
    }
    lock.unlock();
    for (const auto& fence : passed) fence->wait();  // It returns at once: see `wait_for_frees`.
  }

  /// Returns the fences that show those streams to be idle.
  Fences forget_idle_streams() {
    assert(mutex_.is_held());
    Fences passed;
    std::erase_if(freeing_streams_, [&](const auto& item) {
      const std::shared_ptr<const Fence> fence = item.second.fence();
      if (fence == nullptr || !fence->passed()) return false;
      passed.push_back(fence);
      return true;
    });
    streams_after_sweep_ = std::max(freeing_streams_.size(), least_streams_to_sweep);
    return passed;
  }

  // A pool gives back only the memory whose free the host has waited for, through its stream.
  void wait_for_frees() {
    std::unordered_map<std::uint64_t, FreeingStream> streams;
    std::unique_lock lock(mutex_);
    streams.swap(freeing_streams_);
    lock.unlock();
    const AtScopeEnd keep_the_rest([&] {
      lock.lock();
      freeing_streams_.merge(streams);
    });
    std::erase_if(streams, [](const auto& item) {
      const std::shared_ptr<const Fence> fence = item.second.fence();
      if (fence != nullptr) fence->wait();
      return fence != nullptr;
    });
    if (!streams.empty() || has_unmarked_free_.exchange(false)) wait_for_device(epoch());
  }

  void do_trim() override {
    if (attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) == 0) return;
    if (epoch().alive()) wait_for_frees();
    check(driver.cuMemPoolTrimTo(pool_.get(), 0), "trimming a memory pool");
  }

  void do_enable_peer_access(Device peer) override {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, peer.ordinal()},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(driver.cuMemPoolSetAccess(pool_.get(), &access, 1), "enabling peer access");
  }

  void do_complete_stats(Stats& stats) const override {
    const RelaxedCapture relaxed(epoch());
    stats.reserved_bytes = attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
    stats.peak_reserved_bytes = attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH);
  }

  void reset_own_peaks() override {
    const RelaxedCapture relaxed(epoch());
    cuuint64_t zero = 0;
    check(driver.cuMemPoolSetAttribute(pool_.get(), CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero),
          "resetting a memory pool's peak");
  }

  [[nodiscard]] std::size_t attribute(CUmemPool_attribute which) const {
    cuuint64_t value = 0;
    check(driver.cuMemPoolGetAttribute(pool_.get(), which, &value), "querying a memory pool");
    return value;
  }

  const Stream stream_;
  std::unique_ptr<CUmemPoolHandle_st, DestroyPool> pool_;
  Mutex mutex_;
  std::unordered_map<std::uint64_t, FreeingStream> freeing_streams_;
  std::size_t streams_after_sweep_ = least_streams_to_sweep;
  std::atomic<bool> is_reserving_{false};
  std::atomic<bool> has_unmarked_free_{false};
};

std::shared_ptr<Allocator> make_async(Device device, const Spec& spec) {
  require_feature(device.properties().memory_pools, device, spec, "CUDA memory pools");
  const std::size_t initial = initial_bytes(spec);
  auto async = make_builtin<Async>(
      device, spec.size("limit").value_or(std::numeric_limits<std::size_t>::max()));
  if (initial != 0 && !async->reserve(initial)) fail_to_reserve(device, initial);
  return async;
}

}  // namespace

Strategy async_strategy() {
  return {.name = "async",
          .summary = "cudaMallocAsync on a pool of its own that keeps its memory",
          .options = {initial_option()},
          .make = make_async};
}

}  // namespace quarry::detail
