#include "requests/builtin_allocator.hpp"
#include "strategies/builtin.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

class Managed final : public BuiltinAllocator {
 public:
  Managed(Device device, bool prefetches)
      : BuiltinAllocator(device, Accounting::per_block,
                         {.host_visible = true, .most_kept_bytes = 0}),
        prefetches_(prefetches) {}

 private:
  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    // CUDA promises addresses for any size, and the program would die when it came to use them.
    if (bytes > most_bytes_) return nullptr;
    CUdeviceptr address = 0;
    if (!had_memory(driver.cuMemAllocManaged(&address, bytes, CU_MEM_ATTACH_GLOBAL),
                    "allocating managed memory")) {
      return nullptr;
    }
    void* pointer = reinterpret_cast<void*>(address);
    if (prefetches_) {
      attempt("prefetch", [&] { prefetch_managed(pointer, bytes, device(), device(), stream); });
    }
    return pointer;
  }

  // The free waits for all the device's work, which covers the stream's.
  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef /*stream*/) noexcept override {
    check_quietly(driver.cuMemFree(address_of(pointer)), "free managed memory");
  }

  // Every GPU can reach managed memory as it is.
  void do_enable_peer_access(Device /*peer*/) override {}

  const bool prefetches_;
  const std::size_t most_bytes_ =
      device().memory().total_bytes + Device::host().memory().total_bytes;
};

std::shared_ptr<Allocator> make_managed(Device device, const Spec& spec) {
  require_feature(!device.is_host() && device.properties().managed_memory, device, spec,
                  "unified memory");
  return make_builtin<Managed>(device, spec.flag("prefetch").value_or(false));
}

}  // namespace

Strategy managed_strategy() {
  return {.name = "managed",
          .summary = "unified memory, which moves between the host and the GPUs on demand",
          .options = {{"prefetch", "move each new block to the GPU ahead of its first use"}},
          .make = make_managed};
}

}  // namespace quarry::detail
