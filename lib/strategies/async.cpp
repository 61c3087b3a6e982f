#include <algorithm>
#include <limits>
#include <tuple>

#include "core/builtin_allocator.hpp"
#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "strategies/builtin.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

struct DestroyPool {
  // CUDA puts this off until the pool's pending frees are done. A reset does not destroy a pool.
  void operator()(CUmemoryPool pool) const noexcept {
    if (forked) return;
    const RelaxedCapture relaxed(epoch);
    driver.cuMemPoolDestroy(pool);
  }

  Epoch epoch;
};

/// A reset destroys the streams, but does not free the pool's blocks.
void free_without_stream(Device device, void* pointer) noexcept {
  attempt("free a block from before a reset", [&] {
    const DeviceGuard guard(device);
    check(driver.cuMemFree(reinterpret_cast<CUdeviceptr>(pointer)), "cuMemFree");
  });
}

/// cudaMallocAsync, on a pool of its own so that the device's default pool stays as it is.
class Async final : public BuiltinAllocator {
 public:
  Async(Device device, std::size_t keep_bytes)
      : BuiltinAllocator(device, Accounting::per_block,
                         {.cache_survives_reset = true, .free_after_reset = free_without_stream}),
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

  [[nodiscard]] bool reserve(std::size_t bytes) {
    const RelaxedCapture relaxed(epoch());
    void* pointer = do_allocate(bytes, stream_);
    if (pointer == nullptr) return false;
    do_deallocate(pointer, bytes, stream_);
    stream_.synchronize();
    return true;
  }

 private:
  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    CUdeviceptr pointer = 0;
    const CUresult status = driver.cuMemAllocFromPoolAsync(&pointer, bytes, pool_.get(), stream);
    return had_memory(status, "cudaMallocAsync") ? reinterpret_cast<void*>(pointer) : nullptr;
  }

  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef stream) noexcept override {
    if (driver.cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(pointer), stream) == CUDA_SUCCESS)
      return;
    attempt("wait for the device", [&] { wait_for_device(epoch()); });
    free_without_stream(device(), pointer);
  }

  void do_trim() override {
    if (attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) == 0) return;
    // CUDA notices a finished free when its stream is synchronised, or before it refuses a request.
    // The streams may be destroyed or capturing, so this makes a request that must be refused.
    wait_for_device(epoch());
    if (epoch().alive()) std::ignore = reserve(16 * device().memory().total_bytes);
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

  [[nodiscard]] std::size_t attribute(CUmemPool_attribute which) const {
    cuuint64_t value = 0;
    check(driver.cuMemPoolGetAttribute(pool_.get(), which, &value), "querying a memory pool");
    return value;
  }

  const Stream stream_;
  std::unique_ptr<CUmemPoolHandle_st, DestroyPool> pool_;
};

std::shared_ptr<Allocator> make_async(Device device, const Spec& spec) {
  require_feature(device.properties().memory_pools, device, spec, "CUDA memory pools");
  const std::size_t initial = initial_bytes(spec);
  auto async = std::make_shared<Async>(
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
