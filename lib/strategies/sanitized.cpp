#include "strategies/sanitized.hpp"

#include <cuda_runtime_api.h>

#include "platform/toolkit.hpp"
#ifdef QUARRY_HAS_NVTX_MEMORY
#include <nvtx3/nvToolsExtMem.h>
#endif

#include <cstdlib>

#include "strategies/builtin.hpp"
#include "strategies/slab_pool.hpp"
#include "support/lazy.hpp"
#include "support/log.hpp"

namespace quarry::detail {
#ifdef QUARRY_HAS_NVTX_MEMORY
namespace {

template <class Description>
Description nvtx_description() {
  Description description{};
  description.extCompatID = NVTX_EXT_COMPATID_MEM;
  description.structSize = sizeof(Description);
  return description;
}

/// Slabs from cudaMalloc, declared through NVTX as heaps of which only the blocks may be touched.
class DeclaredSlabs final : public SlabSource {
 public:
  explicit DeclaredSlabs(Device device) : epoch_(Epoch::current(device)) {}

  SlabMemory allocate(std::size_t bytes) override {
    void* slab = nullptr;
    if (!had_memory(cudaMalloc(&slab, bytes), "cudaMalloc")) return {};

    const nvtxMemVirtualRangeDesc_t range{bytes, slab};
    auto description = nvtx_description<nvtxMemHeapDesc_t>();
    description.usage = NVTX_MEM_HEAP_USAGE_TYPE_SUB_ALLOCATOR;
    description.type = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
    description.typeSpecificDescSize = sizeof(range);
    description.typeSpecificDesc = &range;
    return {slab, nvtxMemHeapRegister(domain(), &description)};
  }

  void free(SlabMemory slab) noexcept override {
    nvtxMemHeapUnregister(domain(), static_cast<nvtxMemHeapHandle_t>(slab.handle));
    check_quietly(cudaFree(slab.start), "free device memory");
  }

  [[nodiscard]] std::size_t margin() const noexcept override { return 1024; }
  [[nodiscard]] bool frees_wait() const noexcept override { return true; }

  void on_allocate(SlabMemory slab, void* block, std::size_t bytes) noexcept override {
    const nvtxMemVirtualRangeDesc_t range{bytes, block};
    auto batch = nvtx_description<nvtxMemRegionsRegisterBatch_t>();
    batch.regionType = NVTX_MEM_TYPE_VIRTUAL_ADDRESS;
    batch.heap = static_cast<nvtxMemHeapHandle_t>(slab.handle);
    batch.regionCount = 1;
    batch.regionDescElementSize = sizeof(range);
    batch.regionDescElements = &range;
    nvtxMemRegionsRegister(domain(), &batch);
  }

  void on_free(void* block, CUstream stream) noexcept override {
    // The sanitizer hears of the free at once, while the work queued before it may still be to run.
    attempt("wait for a block's last users", [&] { wait_for_stream(epoch_, stream); });
    const nvtxMemRegionRef_t region{.pointer = block};
    auto batch = nvtx_description<nvtxMemRegionsUnregisterBatch_t>();
    batch.refType = NVTX_MEM_REGION_REF_TYPE_POINTER;
    batch.refCount = 1;
    batch.refElementSize = sizeof(region);
    batch.refElements = &region;
    nvtxMemRegionsUnregister(domain(), &batch);
  }

 private:
  static nvtxDomainHandle_t domain() noexcept {
    static constinit Lazy<nvtxDomainHandle_t> handle;
    return handle.get([] { return nvtxDomainCreateA("quarry"); });
  }

  Epoch epoch_;
};

}  // namespace

std::shared_ptr<Allocator> make_sanitized(Device device, std::size_t initial) {
  auto pool = make_builtin<SlabPool>(device, std::make_unique<DeclaredSlabs>(device));
  if (initial != 0 && !pool->reserve(initial)) fail_to_reserve(device, initial);
  return pool;
}

#else

// The sanitizer sees each block of cudaMalloc's by itself.
std::shared_ptr<Allocator> make_sanitized(Device device, std::size_t /*initial*/) {
  return direct_strategy().make(device, Spec("direct"));
}

#endif

Option sanitize_option() {
  return {"sanitize", "show each block to compute-sanitizer (default: on when run under it)"};
}

bool wants_sanitizing(Device device, const Spec& spec) {
  const char* tool = std::getenv("NVTX_INJECTION64_PATH");  // NOLINT(concurrency-mt-unsafe)
  const bool is_watched =
      tool != nullptr && std::string_view(tool).find("libsanitizer") != std::string_view::npos;
  return spec.flag("sanitize").value_or(is_watched) && !device.is_host();
}

}  // namespace quarry::detail
