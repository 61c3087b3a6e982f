#include <cuda_runtime_api.h>

#include <cstdlib>

#include "platform/driver.hpp"
#include "requests/builtin_allocator.hpp"
#include "strategies/builtin.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

class Direct final : public BuiltinAllocator {
 public:
  explicit Direct(Device device)
      : BuiltinAllocator(device, Accounting::per_block, {.most_kept_bytes = 0}) {}

 private:
  void* do_allocate(std::size_t bytes, StreamRef /*stream*/) override {
    void* pointer = nullptr;
    return had_memory(cudaMalloc(&pointer, bytes), "cudaMalloc") ? pointer : nullptr;
  }

  // cudaFree waits for all the device's work, which covers the stream's.
  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef /*stream*/) noexcept override {
    check_quietly(cudaFree(pointer), "free device memory");
  }
};

class HostDirect final : public Allocator {
 public:
  HostDirect() : Allocator(Device::host()) {}

 private:
  void* do_allocate(std::size_t bytes, StreamRef /*stream*/) override {
    if (bytes > total_bytes_) return nullptr;
    return std::aligned_alloc(default_alignment, round_up(bytes, default_alignment));
  }

  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef /*stream*/) noexcept override {
    std::free(pointer);  // NOLINT(cppcoreguidelines-no-malloc)
  }

  const std::size_t total_bytes_ = Device::host().memory().total_bytes;
};

}  // namespace

Strategy direct_strategy() {
  return {.name = "direct",
          .summary = "cudaMalloc and cudaFree for each block",
          .make = [](Device device, const Spec&) -> std::shared_ptr<Allocator> {
            if (device.is_host()) return std::make_shared<HostDirect>();
            return make_builtin<Direct>(device);
          }};
}

}  // namespace quarry::detail
