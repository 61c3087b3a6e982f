#include "strategies/builtin.hpp"
#include "strategies/slab_pool.hpp"

namespace quarry::detail {
namespace {

class PinnedSlabs final : public SlabSource {
 public:
  void* allocate(std::size_t bytes) override {
    if (bytes > host_bytes_) return nullptr;
    void* slab = nullptr;
    const CUresult status = driver.cuMemHostAlloc(&slab, bytes, CU_MEMHOSTALLOC_PORTABLE);
    return had_memory(status, "pinning host memory") ? slab : nullptr;
  }

  void free(void* slab) noexcept override { driver.cuMemFreeHost(slab); }

  [[nodiscard]] bool is_host_memory() const noexcept override { return true; }

 private:
  const std::size_t host_bytes_ = Device::host().memory().total_bytes;
};

std::shared_ptr<Allocator> make_pinned(Device device, const Spec& spec) {
  require_feature(!device.is_host(), device, spec, "CUDA");
  return std::make_shared<SlabPool>(device, std::make_unique<PinnedSlabs>());
}

}  // namespace

Strategy pinned_strategy() {
  return {.name = "pinned",
          .summary = "a pool of page-locked host memory, which kernels can reach too",
          .make = make_pinned};
}

}  // namespace quarry::detail
