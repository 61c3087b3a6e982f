#include "strategies/builtin.hpp"
#include "strategies/slab_pool.hpp"

namespace quarry::detail {
namespace {

class PinnedSlabs final : public SlabSource {
 public:
  SlabMemory allocate(std::size_t bytes) override {
    if (bytes > host_bytes_) return {};
    void* slab = nullptr;
    const CUresult status = driver.cuMemHostAlloc(&slab, bytes, CU_MEMHOSTALLOC_PORTABLE);
    return {had_memory(status, "pinning host memory") ? slab : nullptr};
  }

  void free(SlabMemory slab) noexcept override {
    check_quietly(driver.cuMemFreeHost(slab.start), "free pinned memory");
  }

  // Pinned memory cannot be swapped out, and the kernel may kill a process rather than refuse it.
  [[nodiscard]] std::size_t most_bytes_without_waiting() const noexcept override {
    return host_bytes_ / 4;
  }

  [[nodiscard]] bool is_host_memory() const noexcept override { return true; }

 private:
  const std::size_t host_bytes_ = Device::host().memory().total_bytes;
};

std::shared_ptr<Allocator> make_pinned(Device device, const Spec& spec) {
  require_feature(!device.is_host(), device, spec, "CUDA");
  return make_builtin<SlabPool>(device, std::make_unique<PinnedSlabs>());
}

}  // namespace

Strategy pinned_strategy() {
  return {.name = "pinned",
          .summary = "a pool of page-locked host memory, which kernels can reach too",
          .make = make_pinned};
}

}  // namespace quarry::detail
